"""Split logits of anchors x classes into a cell for each anchor."""

import dataclasses

from torch import Tensor

from dal3d.scoring.sampling.executor import PassOutputs


def split_anchors(outputs: PassOutputs, name_count: int | None, kind: str) -> PassOutputs:
    """Return `outputs` with logits [B, *cells, A, C] or [R * A, C] if they have A * C channels.

    C is the prediction's `class_count`, or else `name_count`, the length of `class_names`.
    Channel a * C + c is class c of anchor a.
    """
    first = outputs.first
    class_count = first.class_count or name_count
    if not class_count or first.logits is None or first.classes is not None:
        return outputs
    width = first.channel_count
    anchor_count, remainder = divmod(width, class_count)
    if first.class_count is None:
        has_extra_class = width == class_count + 1 and kind != "sigmoid"  # Such as background.
        if remainder or has_extra_class:
            return outputs
        if anchor_count > 1 and kind != "sigmoid":
            raise ValueError(
                f"the output has {width} channels for {class_count} class_names; pass "
                "kind='sigmoid' for an anchor head, or state the width of each softmax with "
                "Prediction(class_count=...)"
            )
    if remainder:
        raise ValueError(f"logits has {width} channels, no multiple of class_count={class_count}")
    if anchor_count == 1:
        return outputs
    is_rows = first.frame is not None
    logits = first.logits.movedim(first.class_axis, -1)
    cell_shape = (len(logits) * anchor_count,) if is_rows else (*logits.shape[:-1], anchor_count)

    def split_field(name: str, passes: Tensor) -> Tensor:
        """Convert the field `name` of t passes, [t, ...]."""
        shape = len(passes), *cell_shape
        if name == "logits":
            passes = passes.movedim(2, -1) if first.class_axis == 1 else passes
            return passes.reshape(*shape, class_count)
        if (
            name == "boxes"
            and passes[0].numel() == logits[..., 0].numel() * anchor_count * passes.shape[-1]
        ):
            return passes.reshape(*shape, passes.shape[-1])
        if name == "points" and passes[0, ..., 0].numel() == logits[..., 0].numel():
            return passes.flatten(1, -2).repeat_interleave(anchor_count, 1).view(*shape, -1)
        if name in ("mask", "frame", "regions") and passes[0].numel() == logits[..., 0].numel():
            return passes.flatten(1).repeat_interleave(anchor_count, 1).view(shape)
        return passes

    fields = {name: split_field(name, t[None])[0] for name, t in first.get_tensors().items()}
    return dataclasses.replace(
        outputs,
        first=dataclasses.replace(first, class_axis=-1, **fields),  # type: ignore[arg-type]
        chunks=({n: split_field(n, t) for n, t in chunk.items()} for chunk in outputs.chunks),
    )
