"""Pruning and growing a parameter in place, with its state, its gradient and its layers."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from dualadam import spec, torch_layers
from dualadam.kernels.contract.layout import dtype_name
from dualadam.kernels.eager.bags import bounds_of
from dualadam.torch._private import internals, memory
from dualadam.torch.gradients import sparse
from dualadam.torch.gradients.restricting import Rows, ids_of
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.state import files
from dualadam.torch.state.slots import State, allocate


class Resizing:
    """Which rows a parameter is to have. Making this checks the arguments, and changes nothing."""

    def __init__(self, param: Tensor, keep: Rows | None, append: Tensor | None, label: str) -> None:
        if not param.dim():
            raise ValueError(f"The {label} is a scalar, so it has no rows to resize.")
        self.param = param
        self.label = label
        height = len(param)
        everything = torch.arange(height, device=param.device)
        self.kept = everything if keep is None else ids_of("keep", keep, height, param.device)
        # Each old row's new number, or -1.
        self.renumbered = torch.full_like(everything, -1)
        self.renumbered[self.kept] = torch.arange(len(self.kept), device=param.device)
        if self.renumbered.ge(0).sum() != len(self.kept):
            raise ValueError("`keep` lists a row twice. To clone a row, pass it in `append`.")
        self.added = param.new_empty((0, *param.shape[1:])) if append is None else append
        form = getattr(self.added, "shape", None)
        has_rows = isinstance(self.added, Tensor) and self.added.dim() > 0
        if not has_rows or self.added.shape[1:] != param.shape[1:]:
            raise ValueError(
                f"`append` must be a tensor of new rows for the {label}, with the same shape "
                f"beyond the first dimension. It is {append if form is None else tuple(form)!r}."
            )
        holders = [x for x in torch_layers.embedding_layers() if torch_layers.weight_of(x) is param]
        self.layers = [(layer, self._attributes(layer)) for layer in holders]

    def _attributes(
        self, layer: torch.nn.Embedding | torch.nn.EmbeddingBag
    ) -> Mapping[str, int | tuple[int, ...]]:
        """What must change on a layer whose weight this is."""
        if isinstance(layer.num_embeddings, tuple):  # an `EmbeddingBags`
            bounds = bounds_of(layer.num_embeddings, self.kept.device)
            tables = torch.bucketize(self.kept, bounds[1:], right=True)
            heights = tables.bincount(minlength=len(bounds) - 1).tolist()
            heights[-1] += len(self.added)
            if not all(heights) or tables.diff().lt(0).any():
                raise ValueError(
                    "The tables of an EmbeddingBags must stay in order, and each must keep a row. "
                    "Sort `keep`, or pass a mask."
                )
            return {"num_embeddings": tuple(heights)}
        changes = {"num_embeddings": len(self.kept) + len(self.added)}
        if layer.padding_idx is not None:
            changes["padding_idx"] = int(self.renumbered[layer.padding_idx])
            if changes["padding_idx"] < 0:
                raise ValueError(f"`keep` drops the padding row, {layer.padding_idx}. Keep it.")
        return changes

    @torch.no_grad()
    def prepare(
        self, rule: spec.Rule, state: State, folder: files.Folder | None
    ) -> Callable[[], None]:
        """Allocate and copy, once all rows are up to date. The result swaps the new tensors in."""
        param = self.param
        count = len(self.kept)
        slots = {}
        weight = self._resized(param, self.added)
        for name, old in state.items():
            if torch.is_tensor(old) and old.shape in (param.shape, param.shape[:1]):
                slot = spec.Slot(name, dtype_name(old.dtype), per_row=old.shape != param.shape)
                slots[name] = new = allocate(slot, weight, folder)
                files.copy_rows(new[:count], old.to_dense(), self.kept)
                new[count:] = rule.initial_value(slot)
        grad = self._gradient(weight)

        def commit() -> None:
            param.grad = None
            memory.replace_data(param, weight)
            param.grad = grad
            state.update(slots)
            for layer, attributes in self.layers:
                vars(layer).update(attributes)

        return commit

    def _resized(self, old: Tensor, added: Tensor | float) -> Tensor:
        new = old.new_empty((len(self.kept) + len(self.added), *old.shape[1:]))
        files.copy_rows(new[: len(self.kept)], old, self.kept)
        new[len(self.kept) :] = added
        return new

    def _gradient(self, weight: Tensor) -> Tensor | None:
        """That of the rows that are kept, for a call between `backward()` and `step()`."""
        grad = self.param.grad
        if grad is None:
            return None
        if isinstance(grad, RowGradient):
            touched = grad.rows().touched()
            rows = touched._replace(ids=self.renumbered[touched.ids]).without(-1)
            return RowGradient.of(weight.shape, weight.stride(), rows)
        if not grad.is_sparse:
            return self._resized(grad, 0)
        indices = internals.indices(grad).clone()
        indices[0] = self.renumbered[indices[0]]
        stays = indices[0] >= 0
        return sparse.with_entries(weight, indices[:, stays], internals.values(grad)[stays])
