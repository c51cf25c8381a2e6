"""nopal inspect"""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from nopal.cli import terminal
from nopal.cli.options import cache_options, file_options, find_model
from nopal.errors import ModelError, PluginError
from nopal.files import ModelFile
from nopal.hooks import registry
from nopal.hooks.manager import Hooks, hooks_for
from nopal.hooks.network import build_network
from nopal.sizes import size_text
from nopal.tools.inspection import layer_graph, memory_needed

ITEMS_SHOWN = 8
CHARACTERS_SHOWN = 72

Report = dict[str, Any]


@click.command()
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--full", is_flag=True, help="Show long arrays and strings whole.")
@click.option("--graph", is_flag=True, help="Show a layer's ops, their fusion, and the hooks.")
@click.option("--layer", type=int, metavar="N", help="--graph for this layer.  [default: 0]")
@cache_options
@file_options
def inspect(
    model: str,
    as_json: bool,
    full: bool,
    graph: bool,
    layer: int | None,
    context: int | None,
    kv_type: str,
    arch: str | None,
    plugins: tuple[str, ...],
    overrides: dict[str, object],
) -> None:
    """Show a model's metadata and tensors, its plugin, and the memory that it needs.

    No weights are loaded, and the file need not be one that can run.
    """
    graph = graph or layer is not None
    if arch is not None:  # a misspelt name is a mistake of the caller's, not a fact about the file
        registry.find(arch, registry.ARCHITECTURES)
    for name in plugins:
        registry.find(name, registry.EXTENSIONS)
    with ModelFile(find_model(model), overrides) as file:
        if graph:
            report = _graph(file, hooks_for(file, arch, plugins), layer or 0)
        else:
            report = _contents(file, full) | _fitness(file, arch, plugins, context, kv_type)
    if as_json:
        terminal.show_json(report, indent=2)
    elif graph:
        _show_graph(report)
    else:
        _show_contents(report, full)
        _show_summary(report)


def _contents(file: ModelFile, full: bool) -> Report:
    tensors = file.tensors.values()
    return {
        "path": str(file.path),
        "architecture": _plain(file.metadata.get("general.architecture"), full),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "tensor_bytes": sum(tensor.nbytes for tensor in tensors),
        "metadata": {key: _plain(value, full) for key, value in file.metadata.items()},
        "tensors": [
            {"name": t.name, "shape": list(t.shape), "type": t.type.name, "bytes": t.nbytes}
            for t in tensors
        ],
    }


def _fitness(
    file: ModelFile, arch: str | None, plugins: tuple[str, ...], context: int | None, kv_type: str
) -> Report:
    """As much as can be learnt before something fails, and then what did."""
    report: Report = {"plugin": None, "memory": None, "problem": None}
    try:
        hooks = hooks_for(file, arch, plugins)
        if chosen := hooks.architecture:
            report["plugin"] = {key: getattr(chosen, key) for key in ("name", "package", "version")}
        report["memory"] = asdict(memory_needed(build_network(file, hooks), context, kv_type))
        _ask_text_hooks(file, hooks)
    except (ModelError, PluginError) as error:
        report["problem"] = str(error)
    return report


def _graph(file: ModelFile, hooks: Hooks, layer: int) -> Report:
    report = asdict(layer_graph(build_network(file, hooks), layer))
    try:
        _ask_text_hooks(file, hooks)
    except (ModelError, PluginError) as error:  # a port often has its graph before its tokenizer
        terminal.note(f"Warning: {error}")
    return report | {"hooks": hooks.answers}


def _ask_text_hooks(file: ModelFile, hooks: Hooks) -> None:
    hooks.call("chat_template", file=file, tokenizer=hooks.call("tokenizer", file=file))


def _plain(value: Any, full: bool) -> Any:
    """A metadata value as JSON can hold it."""
    if isinstance(value, tuple | np.ndarray):
        cut = not full and len(value) > ITEMS_SHOWN
        items = [_plain(item, full) for item in (value[:ITEMS_SHOWN] if cut else value)]
        return {"length": len(value), "first": items} if cut else items
    if isinstance(value, np.generic):
        value = value.item()
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _value_text(value: Any, full: bool) -> str:
    if isinstance(value, dict):
        return f"{value['length']} items: {str(value['first'])[:-1][:CHARACTERS_SHOWN]} ...]"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    return text if full or len(text) <= CHARACTERS_SHOWN else f"{text[:CHARACTERS_SHOWN]}..."


def _show_contents(report: Report, full: bool) -> None:
    metadata = [(key, _value_text(value, full)) for key, value in report["metadata"].items()]
    terminal.show_table([("KEY", "VALUE"), *metadata])
    terminal.show()
    if tensors := [
        (tensor["name"], " x ".join(map(str, tensor["shape"])), tensor["type"], tensor["bytes"])
        for tensor in report["tensors"]
    ]:
        terminal.show_table([("TENSOR", "SHAPE", "TYPE", "BYTES"), *tensors])
        terminal.show()


def _show_summary(report: Report) -> None:
    """It comes last, so that it is what stays on the screen."""
    plugin, memory = report["plugin"], report["memory"]
    types = Counter(tensor["type"] for tensor in report["tensors"]).most_common()
    counts = [f"{count} {kind}" for kind, count in types]
    rows = [
        ("File", report["path"]),
        ("Architecture", report["architecture"] or "not stated"),
        ("Plugin", "{name} ({package} {version})".format(**plugin) if plugin else "none"),
        ("Parameters", f"{report['parameters']:,}"),
        ("Tensors", ", ".join([size_text(report["tensor_bytes"]), *counts])),
    ]
    if memory:
        per_token = f"{memory['kv_bytes_per_token']:,} bytes a token, as {memory['kv_type']}"
        rows += [
            ("Weights in memory", size_text(memory["weight_bytes"])),
            ("KV cache", f"up to {size_text(memory['kv_cache_bytes'])} ({per_token})"),
            (f"Total at {memory['context']} tokens", size_text(memory["total_bytes"])),
        ]
    if report["problem"]:
        rows.append(("Cannot run", report["problem"]))
    terminal.show_table(rows)


def _show_graph(report: Report) -> None:
    ops = [
        (f"{op['name']} = {op['op']}({', '.join(op['inputs'])})", op["width"], op["details"])
        for op in report["ops"]
    ]
    terminal.show(f"Ops of layer {report['layer']}, whose input is x, with their widths")
    terminal.show_table(ops, "  ")
    terminal.show(f"\nFused into {len(report['stages'])} stages")
    terminal.show_table(enumerate(report["stages"], 1), "  ")
    terminal.show("\nPlugins that answered each hook")
    terminal.show_table([(hook, ", ".join(names)) for hook, names in report["hooks"].items()], "  ")
