"""Finding the documents of a packed batch in its `position_ids`, as flash attention does."""

import functools
import inspect
from collections.abc import Collection
from typing import Any, TypeGuard

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

# Earlier releases count chunks from the start of the row, wherever a document starts.
_CHUNKS_START_AT_THE_ROW = not hasattr(masking_utils, "remap_positions_for_packed_sequence")


def are_positions(positions: Tensor | None, batch: int, length: int) -> TypeGuard[Tensor]:
    """Whether there is one for each token. Some towers and multimodal models give coordinates."""
    return positions is not None and positions.shape in ((1, length), (batch, length))


def find_starts(positions: Tensor, batch: int) -> Tensor | None:
    """Bool [B, S]: where a document starts. It is `None` if each row holds only one.

    A document starts at each of a row's lowest positions. So a mere gap does not start one.
    """
    starts = (positions == positions.amin(1, keepdim=True)).expand(batch, -1)
    if not is_tracing(starts) and not starts[:, 1:].any():
        return None
    return torch.cat([torch.ones_like(starts[:, :1]), starts[:, 1:]], 1)


def boundaries(starts: Tensor) -> Tensor:
    """The `cu_seqlens` of the flattened batch."""
    return torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()


def install(names: Collection[str]) -> None:
    """transformers' masks look for documents only with no cache and no `attention_mask`.

    Most models make a cache by default, so for our names they must also look beside an empty one.
    """
    preprocess = masking_utils._preprocess_mask_arguments
    parameters = list(inspect.signature(preprocess).parameters)

    @functools.wraps(preprocess)
    def with_documents(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        is_done, mask, documents, *sizes = preprocess(*args, **kwargs)
        if is_done or given["config"]._attn_implementation not in names:
            return is_done, mask, documents, *sizes
        if documents is None:
            documents = _documents(given, given[parameters[1]].shape[:2], mask, sizes)
        if documents is not None and _needs_own_chunks(given["config"]):
            mask = documents + 1  # For `with_own_chunks`. A batch with documents has no padding.
        return is_done, mask, documents, *sizes

    masking_utils._preprocess_mask_arguments = with_documents


def with_own_chunks(request: dict[str, Any]) -> dict[str, Any]:
    """A request for a mask, in which each document's chunks start at its own first token.

    The documents' numbers come in place of the padding mask, which is otherwise bool, because
    `torch.compile` cannot read them out of the mask function.
    """
    numbers, config = request.get("attention_mask"), request.get("config")
    if numbers is None or numbers.dtype == torch.bool or not _needs_own_chunks(config):
        return request
    request = {**request, "attention_mask": None}
    size = request["config"].attention_chunk_size
    if request.get("local_size") != size:
        return request
    if request.get("use_vmap"):
        raise ValueError(
            "position_ids mark documents under chunked attention with an or_mask_function or an "
            "and_mask_function; that needs a newer release of transformers"
        )
    tokens = torch.arange(numbers.shape[1], device=numbers.device)
    starts = numbers.diff(prepend=numbers[:, :1] - 1) != 0
    in_document = tokens - (tokens * starts).cummax(1).values
    same_chunk = masking_utils.packed_sequence_mask_function(tokens - in_document % size)
    function = masking_utils.and_masks(masking_utils.causal_mask_function, same_chunk)
    return {**request, "mask_function": function}


def _needs_own_chunks(config: Any) -> bool:
    return _CHUNKS_START_AT_THE_ROW and getattr(config, "attention_chunk_size", None) is not None


def _documents(
    given: dict[str, Any], shape: torch.Size, mask: Tensor | None, sizes: list[Any]
) -> Tensor | None:
    """The number of each token's document. Padding and cached tokens both rule documents out."""
    positions, cache = given.get("position_ids"), given.get("cache", given.get("past_key_values"))
    if shape[1] == 1 or not are_positions(positions, *shape):
        return None
    if (mask is None and cache is None) or given.get("encoder_hidden_states") is not None:
        return None  # transformers has looked, or the keys are another sequence's.
    has_other_keys = sizes[1 if len(sizes) > 2 else 0] != shape[1]  # Early releases give two sizes.
    if is_tracing(positions) and (mask is not None or has_other_keys):
        return None
    starts = find_starts(positions, shape[0])
    if starts is None or (mask is not None and not mask.all()):
        return None
    if not has_other_keys:
        return starts.float().cumsum(1).long() - 1
    if cache is not None and cache.get_seq_length() == 0:
        raise ValueError(
            "position_ids mark several documents in a row, which a static cache cannot hold; pass "
            "use_cache=False"
        )
    return None
