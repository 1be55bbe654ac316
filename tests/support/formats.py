"""What it means for a bundle of an earlier format to open whole."""

_RENAMED = {"int8_layers_by_half": "int8_layers_by_graph"}


def assert_nothing_is_lost(written, manifest):
    _assert_within(written, manifest.model_dump(mode="json"))


def _assert_within(old, new):
    if isinstance(old, dict):
        for key, each in old.items():
            _assert_within(each, new[_RENAMED.get(key, key)])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            _assert_within(*pair)
    else:
        assert old == new
