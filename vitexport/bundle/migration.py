"""bundle.json in formats 1 to 3, as format 4 says the same. Nothing else knows of the older formats.

They have one `input`, and either `outputs` or the length of one vector. The names of the files are the same.
"""

from typing import Any

VECTOR_KEYS = {"classify": "classes", "embed": "embedding_size", "regress": "value_count"}


def migrated(old: dict[str, Any]) -> dict[str, Any]:
    try:
        task = old.get("task") or next(
            (each for each, key in VECTOR_KEYS.items() if old.get(key)), "classify"
        )
        outputs = old.get("outputs") or [{"name": "logits", "shape": [old[VECTOR_KEYS[task]]]}]
        new = old | {"task": task, "graphs": _graphs(old["input"], outputs, old.get("streaming"))}
        if made := old.get("quantization"):
            new["quantization"] = made = {"scale_type": "fp16", **made}
            made["int8_layers_by_graph"] = made.pop("int8_layers_by_half", {})
        return new | {"files": {name: _file(name, old["files"]) for name in old["files"]}}
    except (KeyError, IndexError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"it is not in the format that it states ({error!r})") from error


def _graphs(takes: Any, outputs: Any, streaming: Any) -> list[dict[str, Any]]:
    gives = [_output(each, takes["shape"][0], takes.get("max_batch")) for each in outputs]
    graphs = [{"inputs": [takes], "outputs": gives}]
    if not streaming:
        return graphs
    (_, frames, *frame), step, width = takes["shape"], streaming["step_frames"], streaming["width"]
    spatial = {
        "inputs": [{"dtype": takes.get("dtype", "float32"), "shape": [1, step, *frame]}],
        "outputs": [{"name": "logits", "shape": [1, width], "on_device": True}],
    }
    temporal = {"inputs": [{"shape": [1, frames // step, width]}], "outputs": [_output(outputs[0], 1, None)]}
    parts = {"spatial": spatial, "temporal": temporal}
    return graphs + [{"name": name, "pipeline": "streaming", **each} for name, each in parts.items()]


def _output(old: Any, batch: int, max_batch: int | None) -> dict[str, Any]:
    """Its shape had no batch, and the files gave float32 whatever its type."""
    holds = None if old.get("dtype", "float32") == "float32" else old["dtype"]
    return old | {"shape": [batch, *old["shape"]], "max_batch": max_batch, "dtype": "float32", "holds": holds}


def _file(name: str, files: Any) -> dict[str, Any]:
    """The spatial encoder's file kept the check of both."""
    check = files[name.replace("-temporal.", "-spatial.")].get("check")
    weights = f"{name}.data" if f"{name}.data" in files else None
    return files[name] | {"check": check, "weights": weights}
