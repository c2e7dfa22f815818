"""Small KITTI label and result directories."""


def format_kitti_line(name, slot, score=None, *, height=50, occlusion=0):
    """Format an object of class `name` that overlaps only objects in the same `slot`."""
    text = f"{name} 0 {occlusion} 0 {100 * slot} 100 {100 * slot + 80} {100 + height} "
    return text + f"1.5 1.6 4 {10 * slot} 1.7 20 0.3" + ("" if score is None else f" {score}")


def write_kitti_frames(root, labels=(), results=()):
    """Write frame 0 with 50 detected cars, and frame 1 with `labels` and `results`."""
    cars = [format_kitti_line("Car", slot) for slot in range(50)]
    detections = [format_kitti_line("Car", slot, 0.5) for slot in range(50)]
    for directory, frames in (("labels", (cars, labels)), ("results", (detections, results))):
        (root / directory).mkdir()
        for index, lines in enumerate(frames):
            (root / directory / f"{index:06}.txt").write_text("\n".join(lines))
    return root / "labels", root / "results"
