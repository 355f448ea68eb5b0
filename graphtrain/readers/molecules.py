"""SMILES tables and SDF files, with the atom and bond features that OGB uses."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from graphtrain.data.chunks import ID, SMILES, WHERE, Chunk, Source, named
from graphtrain.data.graphs import Columns, Graphs, offsets
from graphtrain.errors import InputError, import_extra
from graphtrain.readers import text
from graphtrain.readers.archives import suffix
from graphtrain.readers.sheets import TABLES, Sheet
from graphtrain.schema import ReadOptions

ATOM_FEATURES = (
    "atomic_number",
    "chirality",
    "bonds",
    "charge",
    "hydrogens",
    "radicals",
    "hybridization",
    "aromatic",
    "in_ring",
)
BOND_FEATURES = ("bond_type", "stereo", "conjugated")
_MOLECULES_AT_ONCE = 2_000


def claim_smiles(path: Path, options: ReadOptions) -> list[Path]:
    return [path] if path.is_file() and suffix(path) in (*TABLES, ".smi") else []


def claim_sdf(path: Path, options: ReadOptions) -> list[Path]:
    return [path] if path.is_file() and suffix(path) in (".sdf", ".sd") else []


def read_smiles(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    sheet = Sheet(path, options)
    if sheet.find("smiles") is None and sheet.find("source") and sheet.find("target"):
        raise InputError(
            f"{path} is a table of edges. Name the folder that holds it as edges{suffix(path)}, beside "
            f"graphs{suffix(path)}."
        )
    column = sheet.require("smiles")
    chem = import_extra("rdkit.Chem", "chem", "Reading molecules")
    # By default RDKit takes what follows a space as a name, so that "CC O" would be ethane.
    parser = chem.SmilesParserParams()
    parser.parseName = False
    own_id = named(sheet.columns, ["graph_id"])
    for piece in sheet.pieces(verbatim=[column, *own_id]):
        piece = sheet.with_places(piece).with_columns(
            pl.col(column).alias(SMILES), *(pl.col(c).alias(ID) for c in own_id)
        )
        for table in piece.iter_slices(_MOLECULES_AT_ONCE):
            packer = _Packer(chem)
            with chem.rdBase.BlockLogs():
                for smiles in table[SMILES]:
                    # RDKit drops characters beyond ASCII from the ends without a word.
                    molecule = chem.MolFromSmiles(smiles, parser) if smiles and smiles.isascii() else None
                    packer.add(
                        molecule, f"RDKit rejects the SMILES '{smiles[:60]}'" if smiles else "its SMILES is empty"
                    )
            yield packer.chunk(table, "SMILES")


def read_sdf(path: Path, options: ReadOptions, scratch: Path) -> Iterator[Chunk]:
    chem = import_extra("rdkit.Chem", "chem", "Reading molecules")
    records = _sdf_records(path, options.encoding)
    while part := list(islice(records, _MOLECULES_AT_ONCE)):
        packer, rows = _Packer(chem), []
        with chem.rdBase.BlockLogs():
            for line, record in part:
                block, _, fields = record.partition("\nM  END")
                molecule = chem.MolFromMolBlock(block + "\nM  END\n") if "\nM  END" in record else None
                packer.add(molecule, "RDKit rejects its structure, which is invalid or truncated")
                values = re.findall(r"^>[^<\n]*<([^>\n]+)>[^\n]*\n((?:[^\n]*\S[^\n]*\n)*)", fields, re.MULTILINE)
                row = {name.lstrip("_"): value.strip() or None for name, value in values}
                rows.append(row | {WHERE: f"{path}, row {line}", SMILES: molecule and chem.MolToSmiles(molecule)})
        names = dict.fromkeys(name for row in rows for name in row)
        yield packer.chunk(pl.DataFrame(rows, schema=dict.fromkeys(names, pl.String)), "SDF")


def _sdf_records(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each record with its first line. RDKit's supplier hides the fields of a rejected record."""
    record, start = list[str](), 1
    for number, line in enumerate(text.lines(path, encoding), 1):
        if line.startswith("$$$$"):
            yield start, "".join(record)
            record, start = [], number + 1
        else:
            record.append(line)
    if "".join(record).strip():
        yield start, "".join(record)


class _Packer:
    def __init__(self, chem: Any) -> None:
        self.enums = {
            "chirality": chem.ChiralType,
            "hybridization": chem.HybridizationType,
            "bond_type": chem.BondType,
            "stereo": chem.BondStereo,
        }
        self.atoms: list[int] = []
        self.bonds: list[int] = []
        self.sizes: list[tuple[int, int]] = []
        self.problems: dict[int, str] = {}

    def add(self, molecule: Any, problem: str) -> None:
        if molecule is None:
            self.problems[len(self.sizes)] = problem
            self.sizes.append((0, 0))
            return
        self.sizes.append((molecule.GetNumAtoms(), molecule.GetNumBonds()))
        # By index, since RDKit's iterators are several times slower.
        for atom in map(molecule.GetAtomWithIdx, range(self.sizes[-1][0])):
            self.atoms += (
                atom.GetAtomicNum(),
                atom.GetChiralTag(),
                atom.GetTotalDegree(),
                atom.GetFormalCharge(),
                atom.GetTotalNumHs(),
                atom.GetNumRadicalElectrons(),
                atom.GetHybridization(),
                atom.GetIsAromatic(),
                atom.IsInRing(),
            )
        for bond in map(molecule.GetBondWithIdx, range(self.sizes[-1][1])):
            self.bonds += (
                bond.GetBeginAtomIdx(),
                bond.GetEndAtomIdx(),
                bond.GetBondType(),
                bond.GetStereo(),
                bond.GetIsConjugated(),
            )

    def chunk(self, table: pl.DataFrame, format_name: str) -> Chunk:
        atoms = np.array(self.atoms, dtype=np.int64).reshape(-1, len(ATOM_FEATURES))
        bonds = np.array(self.bonds, dtype=np.int64).reshape(-1, 2 + len(BOND_FEATURES))
        node_ptr, edge_ptr = (offsets(counts) for counts in zip(*self.sizes, strict=True))
        graphs = Graphs(
            node_ptr,
            edge_ptr,
            bonds[:, :2],
            self._columns(ATOM_FEATURES, atoms),
            self._columns(BOND_FEATURES, bonds[:, 2:]),
        )
        return Chunk(graphs, table, Source(format_name, directed=False), self.problems)

    def _columns(self, names: tuple[str, ...], values: np.ndarray) -> Columns:
        columns = Columns.of(len(values), texts={name: pl.Series(values[:, i]) for i, name in enumerate(names)})
        # Names outlast RDKit's numbering of them.
        for name in self.enums.keys() & set(names):
            columns.categories[name] = [self.enums[name].values[int(code)].name for code in columns.categories[name]]
        return columns
