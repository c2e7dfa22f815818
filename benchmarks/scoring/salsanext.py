"""SalsaNext split at its first dropout, for peers that run the prefix once."""


def run_prefix(model, image):
    """Return the two skip connections of `model` that no dropout reaches."""
    x, first_skip = model.down[0](model.context(image))
    second = model.down[1]
    return first_skip, second.project(x) + second.stack(x)


def run_pass(model, *prefix_skips):
    """Return the logits of one pass of `model` from `prefix_skips`."""
    second = model.down[1]
    x, skips = second.pool(second.dropout(prefix_skips[1])), list(prefix_skips)
    for down in model.down[2:]:
        x, skip = down(x)
        skips.append(skip)
    x, _ = model.bottom(x)
    for up in model.up:
        x = up(x, skips.pop())
    return model.head(x)
