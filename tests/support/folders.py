def snapshot(folder):
    """Every file and folder inside, hidden ones too, with its contents."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
