import vitexport
from vitexport.cli import options
from vitexport.cli.terminal import note, show_json, show_table


def doctor(as_json: options.Json = False) -> None:
    """Say what this machine has, and how to get what it lacks.

    Example: vitexport doctor
    """
    findings = vitexport.doctor()
    if as_json:
        show_json(findings)
        return
    rows = []
    for each in findings:
        rows.append([each.name, "BROKEN" if each.status == "broken" else each.status, each.found])
        if each.fix:
            rows.append(["", "", f"-> {each.fix}"])
    show_table(["part", "state", "found"], rows, "<<<")
    working = {each.name for each in findings if each.status == "ok"}
    if "[export]" in working:
        note("Next: vitexport onnx MODEL")
    else:
        command = "trt" if "GPU" in working else "check"
        note(f"Next, with a bundle from the workstation: vitexport {command} BUNDLE")
