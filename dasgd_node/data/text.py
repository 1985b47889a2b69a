"""Text in a CSV or JSON Lines file a peer, as a pretrained model's tokens."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pydantic import BaseModel
from torch import Tensor

from dasgd_node.data.cells import Table, column_key, mask
from dasgd_node.data.hub import ModelFiles
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.people import Identities, fingerprints
from dasgd_node.data.problems import Problems
from dasgd_node.data.source import Examples
from dasgd_node.data.tables import CsvContent, Frames, RowSource
from dasgd_node.data.targets import Target
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.schema import Topology

DEFAULT_COLUMN = "text"
DEFAULT_LENGTH = 128
# The rows whose tokens are counted, to warn of those that are cut.
INSPECTED = 2000
# The label that Hugging Face's losses pass over.
IGNORED = -100


class TextEncoding(BaseModel):
    """One column or a pair, cut to `max_length` tokens. A `causal` model predicts each next one.

    With `fixed_length`, every row is padded to the limit, so no row's shape depends on another.
    """

    kind: Literal["text"] = "text"
    columns: list[str]
    max_length: int
    causal: bool
    fixed_length: bool = False

    @property
    def layout(self) -> object:
        """Equal for two encodings that can read the same data."""
        return self.model_dump()


@dataclass(frozen=True)
class TextRows:
    """Tokens exist only a batch at a time."""

    texts: Sequence[pa.Array]
    targets: Tensor
    tokenizer: Any
    encoding: TextEncoding

    def __len__(self) -> int:
        return len(self.targets)

    def tokens(self, rows: np.ndarray, **options: Any) -> Any:
        columns = (text.take(rows).to_pylist() for text in self.texts)
        return self.tokenizer(*columns, **options, verbose=False)

    def take(self, rows: np.ndarray, training: bool) -> dict[str, Tensor]:
        encoding, end = self.encoding, self.tokenizer.eos_token_id
        found = self.tokens(rows, truncation=True, max_length=encoding.max_length)
        ids = found["input_ids"]
        if encoding.causal and end is not None:
            # The model learns where a text ends, unless it was cut short.
            ids = [row if row[-1:] == [end] else [*row, end][: encoding.max_length] for row in ids]
        length = encoding.max_length if encoding.fixed_length else max(1, *map(len, ids))

        def padded(lists: list[list[int]], filler: int) -> Tensor:
            return torch.tensor([row + [filler] * (length - len(row)) for row in lists])

        batch = {
            "input_ids": padded(ids, self.tokenizer.pad_token_id),
            "attention_mask": padded([[1] * max(len(row), 1) for row in ids], 0),
        }
        if len(self.texts) > 1 and "token_type_ids" in found:
            batch["token_type_ids"] = padded(found["token_type_ids"], 0)
        return batch | {"labels": padded(ids, IGNORED) if encoding.causal else self.targets[rows]}


def text_columns(table: Table, names: Sequence[str]) -> list[pa.Array]:
    return [table.column(name).text for name in names]


class TextSource(RowSource[TextEncoding]):
    encoding_type = TextEncoding

    def __init__(self, topology: Topology, peer_id: str, frames: Frames = None) -> None:
        super().__init__(topology, peer_id, frames)
        self._causal, self._columns = self.spec.target is None, self.spec.text
        self.read_tables(self.spec.targets or self._names)
        files = ModelFiles.find(topology.model, topology.folder)
        config = files.text_config()
        _require_head(files.name, config, self._causal)
        self._tokenizer = files.tokenizer()
        limits = self._tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0)
        limit = min(limit for limit in limits if limit and limit > 0)
        self._length = self.spec.max_length or min(DEFAULT_LENGTH, limit)
        if self._length > limit:
            raise InputError(f"data.max_length: {files.name} takes at most {limit:,} tokens")

    def shared_settings(self) -> dict[str, str]:
        return super().shared_settings() | {
            "max_length": str(self._length),
            "text": "a pair of columns" if len(self._names) > 1 else "one column",
        }

    def agree_on_classes(self, gate: Gate, counter: NoisyCounter | None) -> list[str] | None:
        return None if self._causal else super().agree_on_classes(gate, counter)

    def describe_task(self, classes: list[str] | None) -> str:
        return "language modelling" if self._causal else super().describe_task(classes)

    def agree_on_inputs(self, gate: Gate, counter: NoisyCounter | None) -> TextEncoding:
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        own = hashlib.sha256(vocabulary.encode()).hexdigest()
        for peer, theirs in gate.share(Fact.SETTINGS, own, str).items():
            if theirs != own:
                raise InputError(
                    f"the model's tokenizer differs between {self.peer_id} and {peer}; "
                    "give all peers the same copy of the model"
                )
        # Each peer reads its own columns, and predictions use the first peer's names.
        columns, *_ = gate.share(Fact.COLUMNS, self._names, list[str]).values()
        return TextEncoding(
            columns=columns,
            max_length=self._length,
            causal=self._causal,
            fixed_length=counter is not None,
        )

    def examples(
        self, content: CsvContent, rows: np.ndarray, targets: Tensor, encoding: TextEncoding
    ) -> Examples:
        texts = [text.take(rows) for text in text_columns(content.reader.table, self._names)]
        examples = TextRows(texts, targets, self._tokenizer, encoding)
        if content is self.train and len(rows):
            some = np.unique(np.linspace(0, len(rows) - 1, INSPECTED).astype(np.int64))
            lengths = np.array(list(map(len, examples.tokens(some)["input_ids"])))
            if share := (lengths > encoding.max_length).mean():
                message = f"about {share:.1%} of the texts are cut to {encoding.max_length} tokens"
                self.log(f"{message}; data.max_length sets that", logging.WARNING)
        return examples

    @property
    def _names(self) -> list[str]:
        return self._columns or [DEFAULT_COLUMN]

    def content(self, table: Table, digest: str, training: bool, problems: Problems) -> CsvContent:
        self._columns = self._columns or [self._likely_column(table)]
        reader = self.reader_of(self._with_text(table))
        if self.spec.target:
            reader, target = self.labelled(reader, problems)
        else:
            target = Target(table.file, None, np.zeros(len(reader.table.rows)))
        if training:
            self.find_people(reader, {}, set(table.columns) - set(map(column_key, self._names)))
        keys = [
            fingerprints(value.as_buffer() for value in text)
            for text in text_columns(reader.table, self._names)
        ]
        identities = Identities.of([*keys, *target.columns()], self.group_keys(reader))
        return CsvContent(digest, target, identities, reader)

    def _likely_column(self, table: Table) -> str:
        others = [cells.name for key, cells in table.columns.items() if key not in self.taken]
        if DEFAULT_COLUMN in map(column_key, others):
            return DEFAULT_COLUMN
        if len(others) != 1:
            raise InputError(
                f"{table.file}: set data.text to the column that holds the text; "
                f"beside the target it has {', '.join(others) or 'none':.300}"
            )
        return others[0]

    def _with_text(self, table: Table) -> Table:
        filled = np.all([mask(pc.not_equal(t, "")) for t in text_columns(table, self._names)], 0)
        if not filled.any():
            raise InputError(f"{table.file}: no row has text under {' and '.join(self._names)}")
        if not filled.all():
            first, count = table.rows[filled.argmin()], (~filled).sum()
            message = f"{count:,} rows have no text and are left out, first row {first}"
            self.log(f"{table.file}: {message}", logging.WARNING)
        return table.where(filled)


def _require_head(name: str, config: Any, causal: bool) -> None:
    import transformers

    kind = type(config)
    if not causal:
        if kind not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise InputError(f"transformers cannot classify text with {name}, a {kind.model_type}")
        return
    # An encoder sees the token that it is to predict, and would only learn to copy it.
    encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    sees_ahead = config.is_encoder_decoder or (encoder and not getattr(config, "is_decoder", False))
    if sees_ahead or kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"{name} is no causal language model; set data.target to classify the text, "
            "or name a model such as distilbert/distilgpt2"
        )
