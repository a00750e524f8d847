"""Many embedding tables in one weight, so that a step has one lookup, one gradient and one sort."""

import contextlib
import operator
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from dualadam import torch_layers
from dualadam.kernels.eager import bags as on_torch_ops
from dualadam.kernels.eager.bags import Bags, Heights, bounds_of
from dualadam.torch._private import dispatch, internals
from dualadam.torch.core import lookup, request
from dualadam.torch.core.table import table_of
from dualadam.torch.features import compiling
from dualadam.torch.features.graph_lookups import pool_bags

_LOST_OPTIONS = {
    "padding_idx": "Drop the padding from the ids, and pass offsets",
    "max_norm": "Keep this layer on its own",
    "scale_grad_by_freq": "Keep this layer on its own",
}


class EmbeddingBags(nn.Module):
    """Many tables of one width, which are looked up together. Each sample has a bag for each.

    Its gradient holds only the rows that were looked up, with one vector for each bag, so any
    dualadam optimizer is lazy on it. Other optimizers see a dense gradient.

    >>> from dualadam.torch import LazyAdagrad
    >>> bags = EmbeddingBags([1000, 50, 7], 16)
    >>> optimizer = LazyAdagrad(bags.parameters(), rowwise=True)
    >>> features = bags(torch.tensor([[999, 3, 6], [14, 49, 0]]))
    >>> features.shape
    torch.Size([2, 3, 16])
    >>> features.sum().backward()
    >>> optimizer.step()

    Args:
        num_embeddings: The number of rows in each table.
        embedding_dim: The width of a row.
        mode: "sum" or "mean", for the rows of a bag. An empty bag gives zeros.
        include_last_offset: Whether `offsets` ends with the number of ids, as in `nn.EmbeddingBag`.
        device: Of the weight.
        dtype: Of the weight.

    Attributes:
        weight: The tables one after another, drawn from a standard normal as torch's are.
    """

    def __init__(
        self,
        num_embeddings: Iterable[int],
        embedding_dim: int,
        mode: str = "sum",
        *,
        include_last_offset: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        try:
            heights = tuple(map(operator.index, num_embeddings))
            width = operator.index(embedding_dim)
        except TypeError:
            heights = ()
            width = 0
        if not heights or min(*heights, width) < 1:
            raise ValueError(
                "EmbeddingBags takes a list with each table's number of rows, and then one width, "
                f"all positive integers. It got {num_embeddings!r} and {embedding_dim!r}."
            )
        if mode not in ("sum", "mean"):
            raise ValueError(
                f'`mode` must be "sum" or "mean", but is {mode!r}. For "max", keep '
                "`nn.EmbeddingBag`, and give the optimizer auto_sparse=True."
            )
        self.num_embeddings = heights
        self.embedding_dim = width
        self.mode = mode
        self.include_last_offset = include_last_offset
        self._plain_tables: set[int] = set()  # those that came from an `nn.Embedding`
        self.weight = nn.Parameter(torch.empty(sum(heights), width, device=device, dtype=dtype))
        self.reset_parameters()
        self._prepare_compiler()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._prepare_compiler()

    def _prepare_compiler(self) -> None:
        torch_layers.note(self)
        compiling.hook_compiler()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def extra_repr(self) -> str:
        return f"{list(self.num_embeddings)}, {self.embedding_dim}, mode={self.mode!r}"

    @classmethod
    def from_layers(cls, layers: Iterable[nn.Embedding | nn.EmbeddingBag]) -> Self:
        """One module with a copy of these layers' tables.

        >>> EmbeddingBags.from_layers([nn.EmbeddingBag(9, 4), nn.EmbeddingBag(5, 4)])
        EmbeddingBags([9, 5], 4, mode='mean')

        Args:
            layers: They must agree in width, mode, dtype and device, and all be trained or frozen.
        """
        layers = list(layers)
        _check_layers(layers)
        pooled = next((x for x in layers if isinstance(x, nn.EmbeddingBag)), None)
        result = cls(
            [len(x.weight) for x in layers],
            layers[0].weight.size(1),
            pooled.mode if pooled else "sum",
            include_last_offset=bool(pooled and pooled.include_last_offset),
            device="meta",
        )
        weight = torch.cat([x.weight.detach() for x in layers])
        result.weight = nn.Parameter(weight, layers[0].weight.requires_grad)
        result._plain_tables = {i for i, x in enumerate(layers) if isinstance(x, nn.Embedding)}
        return result

    def to_layers(self) -> nn.ModuleList:
        """A stock layer with a copy of each table, for checkpoints and for serving.

        Each is an `nn.EmbeddingBag`, unless `from_layers` took it from an `nn.Embedding`.

        >>> EmbeddingBags([9, 5], 4).to_layers()[1]
        EmbeddingBag(5, 4, mode='sum')
        """
        layers = nn.ModuleList()
        frozen = not self.weight.requires_grad
        for number, table in enumerate(self.weight.detach().split(list(self.num_embeddings))):
            if number in self._plain_tables:
                layers.append(nn.Embedding.from_pretrained(table.clone(), frozen))
            else:
                bag = nn.EmbeddingBag.from_pretrained(
                    table.clone(),
                    frozen,
                    mode=self.mode,
                    include_last_offset=self.include_last_offset,
                )
                layers.append(bag)
        return layers

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Each sample's bags, pooled: `(batch, tables, embedding_dim)`.

        Args:
            input: Ids, each within its own table. They are `(batch, tables)` for bags of one id,
                `(batch, tables, bag)` for bags of one size, or flat, with `offsets`.
            offsets: Where each bag starts in a flat `input`: first the bags of sample 0, table by
                table, then those of sample 1, and so on.
            per_sample_weights: A factor for each id, in the shape of `input`, with `mode="sum"`.
        """
        weight = self.weight
        arguments = weight, input, offsets, per_sample_weights
        learns_weights = per_sample_weights is not None and per_sample_weights.requires_grad
        is_compiled = torch.compiler.is_dynamo_compiling() and compiling.is_hooked()
        if is_compiled and not learns_weights:
            bags = self._batch(*arguments)
            return self._by_sample(pool_bags(weight, *self._request(bags)), bags)
        if not internals.is_tracing():
            return internals.call_uncompiled(self._look_up, *arguments[1:])
        bags = self._batch(*arguments)
        bounds = bounds_of.__wrapped__(self.num_embeddings, input.device)  # no fake one is cached
        return self._by_sample(on_torch_ops.look_up(weight, bags, bounds)[0], bags)

    def _look_up(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        weight = self.weight
        with dispatch.no_torch_function() if table_of(weight) else contextlib.nullcontext():
            bags = self._batch(weight, input, offsets, weights)
            trains = weight.requires_grad and torch.is_grad_enabled()
            found = request.of_merged(weight, *self._request(bags))
            return self._by_sample(lookup.look_up(found, trains), bags)

    def _request(self, bags: Bags) -> tuple[Tensor, Tensor | None, Tensor | None, str, Heights]:
        """The arguments of `request.of_merged` that follow the weight."""
        ids = bags.ids.view(bags.number, bags.length) if bags.offsets is None else bags.ids
        return ids, bags.offsets, bags.scale, self.mode, self.num_embeddings

    def _by_sample(self, vectors: Tensor, bags: Bags) -> Tensor:
        tables = len(self.num_embeddings)
        return vectors.view(bags.number // tables, tables, self.embedding_dim)

    def _batch(
        self, weight: Tensor, input: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Bags:
        """The arguments of `forward`, checked as far as that reads no values."""
        tables = len(self.num_embeddings)
        ids = _integers("input", input, weight)
        shape = ids.shape
        if weight.shape != (sum(self.num_embeddings), self.embedding_dim):
            raise ValueError(
                f"The weight has shape {tuple(weight.shape)}, which does not fit {self!r}. For "
                "other heights, build a new module with `from_layers`."
            )
        if offsets is None and len(shape) in (2, 3) and shape[1] == tables:
            number = shape[0] * tables
            length = shape[2] if len(shape) == 3 else 1
        elif offsets is not None and len(shape) == 1:
            offsets = self._starts(_integers("offsets", offsets, weight).view(-1), shape[0])
            number = offsets.size(0)
            length = 0
        else:
            raise ValueError(
                f"The ids must have shape (batch, {tables}) or (batch, {tables}, bag), or be flat "
                f"and come with offsets. They have shape {tuple(shape)}, "
                f"{'without' if offsets is None else 'with'} offsets."
            )
        if weights is None:
            return Bags(ids, number, offsets, length, None, self.mode == "mean")
        if self.mode != "sum":
            raise ValueError('per_sample_weights need mode="sum". Divide them by each bag\'s size.')
        if (weights.shape, weights.dtype, weights.device) != (shape, weight.dtype, weight.device):
            raise ValueError(
                f"per_sample_weights must be {weight.dtype} of shape {tuple(shape)} on "
                f"{weight.device}, but are {weights.dtype} of shape {tuple(weights.shape)} on "
                f"{weights.device}."
            )
        return Bags(ids, number, offsets, length, weights.contiguous().view(-1))

    def _starts(self, offsets: Tensor, count: int) -> Tensor:
        tables = len(self.num_embeddings)
        number = offsets.size(0) - int(self.include_last_offset)
        if number < 0 or number % tables or (count and not number):
            raise ValueError(
                f"There must be an offset for each of the {tables} tables in each sample"
                f"{', and one more' * self.include_last_offset}, but there are {len(offsets)}. "
                "`include_last_offset` says whether they end with the number of ids."
            )
        is_traced = torch.compiler.is_compiling() or internals.is_tracing()
        can_read = self.include_last_offset and offsets.is_cpu and not is_traced
        last = int(offsets[-1]) if can_read else count
        if last != count:
            raise ValueError(f"The last offset must be the number of ids, {count}, not {last}.")
        return offsets[:number] if self.include_last_offset else offsets


def _integers(name: str, tensor: object, weight: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.int64, torch.int32):
        kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"`{name}` must be a tensor of int64 or int32, but is {kind}.")
    if tensor.device != weight.device:
        raise ValueError(f"`{name}` is on {tensor.device}. Move it to {weight.device}.")
    return tensor.long().contiguous()


def _check_layers(layers: Sequence[nn.Embedding | nn.EmbeddingBag]) -> None:
    if not layers:
        raise ValueError("from_layers needs at least one layer.")
    for number, layer in enumerate(layers):
        if type(layer) not in (nn.Embedding, nn.EmbeddingBag):
            raise TypeError(
                f"Layer {number} is a {type(layer).__name__}, whose lookups may differ from those "
                "of nn.Embedding and nn.EmbeddingBag. Pass one of those, with its weight."
            )
        for option, fix in _LOST_OPTIONS.items():
            value = getattr(layer, option)
            if value is not None and value is not False:
                raise ValueError(f"EmbeddingBags has no `{option}`, as layer {number} does. {fix}.")
    if len({id(x.weight) for x in layers}) < len(layers):
        raise ValueError("Two layers share a weight, and copies would not. Leave those out.")
    pooled = [x for x in layers if isinstance(x, nn.EmbeddingBag)]
    found = {"width": {x.weight.size(1) for x in layers}}
    found |= {name: {getattr(x, name) for x in pooled} for name in ("mode", "include_last_offset")}
    for name in ("dtype", "device", "requires_grad"):
        found[name] = {getattr(x.weight, name) for x in layers}
    for name, values in found.items():
        if len(values) > 1:
            raise ValueError(
                f"The layers differ in {name}: {', '.join(sorted(map(str, values)))}. Build an "
                "EmbeddingBags for each."
            )
