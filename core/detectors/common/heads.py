"""Base classes of detection heads, which map R classifier rows to the network's C classes."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.geometry.boxes import LabelledBoxes
from coteach3d.core.geometry.class_labels import NO_CLASS

UNREPORTED_LOSS_WEIGHT = 0.1  # for a box of a class that the head does not report


class Head(nn.Module):
    """A detection head whose classifier rows each report one class index, or NO_CLASS.

    A NO_CLASS row recognises objects that the head must distinguish but not report.
    """

    # The rows that an added head reserves for objects of the other heads' classes.
    OTHER_CLASS_ROWS: tuple[int, ...] = ()
    class_of_row: Tensor  # [R]
    row_of_class: Tensor  # [C]; R for a class that the head does not report

    def __init__(self) -> None:
        super().__init__()
        self.prior_odds_ratio = 1.0
        # One block of rows per increment, so that the newest block can be trained alone.
        self.classifier = nn.ParameterList()
        self.blocks: list[tuple[int, ...]] = []

    @property
    def row_classes(self) -> list[int]:
        return [class_index for block in self.blocks for class_index in block]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def add_rows(self, class_indices: Sequence[int]) -> None:
        """Append a block with one classifier row for each class index in `class_indices`."""
        raise NotImplementedError

    def _add_block(self, class_indices: Sequence[int], width: int) -> None:
        self.classifier.append((torch.randn(len(class_indices), width) * 0.02).to(self.device))
        self.blocks.append(tuple(class_indices))

    def init_new_classes(self, new_classes: Sequence[ClassInfo], heads: Sequence[Self]) -> None:
        """Initialise the newest block. It ends with `new_classes`; `heads` report the others."""

    def drop_rows(self) -> None:
        self.classifier = nn.ParameterList()
        self.blocks = []

    def update_class_index(self, class_count: int) -> None:
        """Rebuild `class_of_row` and `row_of_class` from `blocks`."""
        row_classes = self.row_classes
        class_rows = [
            row_classes.index(class_index) if class_index in row_classes else len(row_classes)
            for class_index in range(class_count)
        ]
        for buffer_name, lookup_table in (
            ("class_of_row", row_classes),
            ("row_of_class", class_rows),
        ):
            values = torch.tensor(lookup_table, dtype=torch.int64, device=self.device)
            self.register_buffer(buffer_name, values, persistent=False)

    def map_labels_to_rows(self, gt: LabelledBoxes) -> tuple[LabelledBoxes, Tensor]:
        """Return `gt` [B, M] labelled with row indices, and the loss weight [B, M] of each box.

        A class of another head maps to a NO_CLASS row if there is one, and otherwise to padding.
        """
        row_classes = self.row_classes
        row_labels = self.row_of_class[gt.label]
        row_labels = row_labels.where(
            row_labels < len(row_classes),
            row_classes.index(NO_CLASS) if NO_CLASS in row_classes else NO_CLASS,
        )
        row_labels = row_labels.where(gt.valid_mask, NO_CLASS)
        loss_weight = torch.where(
            self.class_of_row[row_labels] != NO_CLASS, 1.0, UNREPORTED_LOSS_WEIGHT
        )
        return LabelledBoxes(gt.boxes, row_labels), loss_weight

    def map_rows_to_classes(self, values: Tensor) -> Tensor:
        """Map `values` [..., R] to [..., C], with 0 for classes that the head does not report."""
        return functional.pad(values, (0, 1)).index_select(-1, self.row_of_class)


class SoftmaxHead(Head):
    """A head with a softmax over its rows, so an added head needs a row for all other classes."""

    OTHER_CLASS_ROWS = (NO_CLASS,)

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def add_rows(self, class_indices: Sequence[int]) -> None:
        self._add_block(class_indices, self._width)

    def compute_row_logits(self, features: Tensor) -> Tensor:
        """Map `features` [..., F] to logits [..., R].

        Each block is multiplied separately, so that new rows leave existing logits bit-identical.
        """
        logits = [functional.linear(features, block) for block in self.classifier]
        return torch.cat(logits, dim=-1) if logits[1:] else logits[0]

    def compute_class_probability(self, logits: Tensor, logit_shift: Tensor | None) -> Tensor:
        """Map `logits` [B, K, R] to probabilities [B, K, C], after adding `logit_shift` [C]."""
        if logit_shift is not None:
            logits = (
                logits + functional.pad(logit_shift - logit_shift.mean(), (0, 1))[self.class_of_row]
            )
        return self.map_rows_to_classes(logits.softmax(-1))
