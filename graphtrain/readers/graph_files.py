"""A file for each graph (GraphML, GML, GEXF, node-link JSON), and NetworkX graphs from Python."""

import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError, fromstring

import polars as pl

from graphtrain.data.chunks import ID, SPLIT, WHERE, Chunk, Source, named, user_columns
from graphtrain.data.splits import PART_OF
from graphtrain.errors import InputError
from graphtrain.readers import text
from graphtrain.readers.archives import files_below, suffix
from graphtrain.readers.delimited import ROW
from graphtrain.readers.label_files import find_label_file, with_labels
from graphtrain.readers.records import cell_text, label_cells, text_table
from graphtrain.readers.rows import GRAPH, NAME, NODE, SOURCE, TARGET, Rows, assemble
from graphtrain.readers.sheets import ROLES
from graphtrain.schema import ReadOptions

_SUFFIXES = (".graphml", ".gml", ".gexf", ".json")
_GRAPHS_AT_ONCE = 1_000
# A graph's row in the graph table, and the graph or the reason that there is none.
Entry = tuple[dict[str, str | None], Any]


def _graph_files(path: Path) -> list[Path]:
    files = [file for file in ([path] if path.is_file() else files_below(path)) if suffix(file) in _SUFFIXES]
    # Beside graphs in another format, JSON files are something else.
    return [file for file in files if suffix(file) != ".json"] or files


def _label_file(path: Path, options: ReadOptions) -> list[Path]:
    return find_label_file(files_below(path, 2) if path.is_dir() else [], options)


def claim(path: Path, options: ReadOptions) -> list[Path]:
    files = _graph_files(path)
    return files and files + _label_file(path, options)


def read(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    files = _graph_files(path)
    root = files[0].parent
    while not all(file.is_relative_to(root) for file in files):
        root = root.parent
    names = [file.relative_to(root) for file in files]

    def labelled(table: pl.DataFrame) -> pl.DataFrame:
        if label_file := _label_file(path, options):
            table = with_labels(table, label_file[0], options)
        folders = [name.parts[:-1] for name in names]
        if all(inside and inside[0].lower() in PART_OF for inside in folders):
            table = table.with_columns(pl.Series(SPLIT, [PART_OF[inside[0].lower()] for inside in folders]))
            folders = [inside[1:] for inside in folders]
        if all(folders):
            has_label = label_file or named(user_columns(table), ("label", "y", "class"))
            table = table.with_columns(pl.Series("folder" if has_label else "label", [inside[0] for inside in folders]))
        return table

    entries: Iterable[Entry] = (
        ({ID: name.as_posix(), WHERE: str(file)}, _parse(file, options))
        for file, name in zip(files, names, strict=True)
    )
    formats = {".graphml": "GraphML", ".gml": "GML", ".gexf": "GEXF", ".json": "node-link JSON"}
    return pack(entries, formats[suffix(files[0])], options, scratch, labelled)


def _parse(path: Path, options: ReadOptions) -> Any:
    import networkx as nx

    content = "".join(text.blocks(path, options.encoding))
    if "<!ENTITY" in content:
        return "it defines XML entities, which are not read"
    # The text is decoded already, whatever its declaration says.
    content = re.sub(r"^\s*<\?xml[^>]*\?>", "", content)
    try:
        with warnings.catch_warnings(action="ignore"):
            if suffix(path) in (".graphml", ".gexf"):
                graph = nx.parse_graphml(content) if suffix(path) == ".graphml" else nx.read_gexf(io.StringIO(content))
                declared = [node.get("id") for node in fromstring(content).iterfind(".//{*}node")]
                return _wrong_nodes(graph, declared) or _with_defaults(graph)
            if suffix(path) == ".gml":
                # As a multigraph, repeated edges are counted by us and not refused.
                return nx.parse_gml(
                    re.sub(r"graph\s*\[(?![^\[]*multigraph)", "graph [ multigraph 1 ", content, count=1), label="id"
                )
            return _node_link(json.loads(content))
    except RecursionError:
        return "it is nested too deeply"
    except (nx.NetworkXError, ParseError, ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        return f"it is truncated or not a valid graph file ({error})"


def _wrong_nodes(graph: Any, declared: list[Any]) -> str | None:
    """NetworkX merges nodes that share an id, and invents those that only an edge names."""
    uses = Counter(declared)
    if repeated := [node for node, count in uses.items() if count > 1]:
        return f"the node id '{repeated[0]}' is a duplicate"
    return next((f"an edge leads to the unknown node '{node}'" for node in graph if node not in uses), None)


def _with_defaults(graph: Any) -> Any:
    """XML formats state defaults once, for all nodes or edges that have no value."""
    for key, items in (("node_default", graph.nodes(data=True)), ("edge_default", graph.edges(data=True))):
        defaults = graph.graph.pop(key, {})
        for *_, attributes in items:
            attributes.update(defaults | attributes)
    graph.graph.pop("mode", None)
    return graph


def _node_link(content: dict[str, Any]) -> Any:
    import networkx as nx

    graph = nx.node_link_graph(content | {"multigraph": True}, edges="links" if "links" in content else "edges")
    if problem := _wrong_nodes(graph, list(nx.node_link_graph(content | {"edges": []}, edges="edges"))):
        return problem
    if len(graph) != len(content["nodes"]):
        return "a node id is a duplicate"
    graph.graph.update({key: value for key, value in content.items() if key not in ("directed", "multigraph")})
    return graph


class _Attributes:
    """Node or edge attributes on their way into Rows, and what their Python types tell."""

    def __init__(self, folder: Path, keys: tuple[str, ...], options: ReadOptions) -> None:
        self.rows = Rows("the graph files", folder, keys, list(options.categorical))
        self.ignore = options.ignore
        self.pending: list[dict[str, Any]] = []
        self.measured: set[str] = set()

    def add(self, keys: dict[str, Any], attributes: dict[Any, Any]) -> None:
        cells = {str(name).lstrip("_"): value for name, value in attributes.items() if not isinstance(value, dict)}
        self.measured.update(name for name, v in cells.items() if not isinstance(v, str) or "." in v)
        self.pending.append({name: cell_text(value) for name, value in (cells | keys).items()})

    def flush(self) -> None:
        if self.pending:
            piece = text_table(self.pending).cast({GRAPH: pl.Int64})
            self.rows.add(piece.with_columns(pl.lit(None, pl.Int64).alias(ROW)), self.ignore)
        self.pending = []

    def finish(self) -> Rows:
        # What the file declares as text is a category, even if it reads "2".
        self.rows.categorical += [
            name for name in self.rows.census if name not in self.measured and name not in ROLES["weight"]
        ]
        return self.rows


def pack(
    entries: Iterable[Entry],
    format_name: str,
    options: ReadOptions,
    scratch: Path,
    labelled: Callable[[pl.DataFrame], pl.DataFrame] = lambda table: table,
) -> Iterator[Chunk]:
    nodes = _Attributes(scratch / "nodes", (NODE, NAME), options)
    edges = _Attributes(scratch / "edges", (SOURCE, TARGET), options)
    rows, problems, directions = [], {}, {}
    # GML and GEXF keep a node's name in `label`. It is a feature only if it repeats in some graph.
    names = {name for name in ("label", "name") if not named([name], options.categorical)}
    numbered = enumerate(entries)
    while part := list(islice(numbered, _GRAPHS_AT_ONCE)):
        for position, (row, graph) in part:
            if isinstance(graph, str):
                problems[position] = graph
                rows.append(row)
                continue
            directions[graph.is_directed()] = row[WHERE]
            own = {
                str(k).lstrip("_"): v
                for k, v in graph.graph.items()
                if not isinstance(v, dict) and k not in ("nodes", "links", "edges")
            }
            labels = label_cells(own.pop("y")) if "y" in own else {}
            cells = {name: cell_text(value) for name, value in own.items()} | labels
            rows.append(cells | {ID: cells.get("graph_id") or cells.get("id")} | row)
            index = {node: i for i, node in enumerate(graph)}
            own_names = _node_names(graph, format_name)
            for node, attributes in graph.nodes(data=True):
                nodes.add({GRAPH: position, NODE: index[node], NAME: own_names[node]}, attributes)
            for start, end, attributes in graph.edges(data=True):
                edges.add({GRAPH: position, SOURCE: index[start], TARGET: index[end]}, attributes)
            names = {
                name
                for name in names
                if _all_differ([value for _, value in graph.nodes(data=name) if value is not None])
            }
        nodes.flush()
        edges.flush()
    if len(directions) > 1 and options.directed is None:
        raise InputError(
            f"{directions[True]} is directed and {directions[False]} is not. "
            "Make them alike, or set dataset.directed=false."
        )
    for name in names & nodes.rows.census.keys():
        del nodes.rows.census[name]
        nodes.rows.left_out[name] = None

    table = labelled(text_table(rows))
    weights = named(edges.rows.census, [options.columns.weight] if options.columns.weight else ROLES["weight"])
    labels_found = [name for name in table.columns if name.startswith("y[")]
    source = Source(
        format_name, True in directions, labels_found, weights[0] if weights else None, has_empty_cells=True
    )
    first = 0
    for chunk in assemble(table, nodes.finish(), edges.finish(), source, None):
        chunk.problems.update({p - first: why for p, why in problems.items() if 0 <= p - first < chunk.table.height})
        first += chunk.table.height
        yield chunk


def _node_names(graph: Any, format_name: str) -> dict[Any, str]:
    """GML numbers its nodes, and keeps their names in `label`."""
    labels = dict(graph.nodes(data="label"))
    if format_name == "GML" and None not in labels.values() and _all_differ(list(labels.values())):
        return {node: str(label) for node, label in labels.items()}
    return {node: str(node) for node in graph}


def _all_differ(values: list[Any]) -> bool:
    return len(set(map(str, values))) == len(values)
