"""`start`, `add`, `add-class`, `set` and `move`: a campaign's data, classes and settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dal3d.cli.campaign.arguments import CampaignArgument, ClipFramesOption, open_campaign
from dal3d.cli.campaign.status import print_status
from dal3d.cli.options import dataset, general, training
from dal3d.cli.output import log_message
from dal3d.common.formatting import format_count

if TYPE_CHECKING:
    from dal3d.loop import Strategy

NoLabelsFlag = Annotated[
    bool, typer.Option("--no-labels", help="Ignore the data set's existing labels.")
]
SelectorOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The selector, as in `dal3d select`.")
]
PassesOption = Annotated[int | None, typer.Option(metavar="N", help="Monte Carlo dropout passes.")]
MembersOption = Annotated[int | None, typer.Option(metavar="N", help="The ensemble size.")]
RegionSizeOption = Annotated[
    float | None,
    typer.Option(
        metavar="METRES", help="Pick columns of this size, such as 2; 0 for whole frames."
    ),
]
PropagateFlag = Annotated[
    bool | None,
    typer.Option(
        "--propagate/--no-propagate", help="Also train on point labels propagated along the drive."
    ),
]
HeldOutDrivesOption = Annotated[
    list[str] | None,
    typer.Option("--test-drive", metavar="NAME", help="A drive to hold out. Repeatable."),
]


def start_campaign(
    directory: CampaignArgument,
    data: dataset.DataArgument,
    tool: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="cvat, sustechpoints or kitti for boxes; semantic-kitti for points.",
        ),
    ],
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="A,B,...", help="The classes to annotate; by default the data's or KITTI's."
        ),
    ] = None,
    learner: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="By default bev_detector, or squeezesegv2 for points; none for your own model.",
        ),
    ] = None,
    preset: training.PresetOption = None,
    sensor: training.SensorOption = None,
    settings: training.LearnerSettingsOption = None,
    strategy: SelectorOption = None,
    passes: PassesOption = None,
    members: MembersOption = None,
    candidates: Annotated[
        int | None, typer.Option(metavar="N", help="Score only N frames for each batch.")
    ] = None,
    test_frames: Annotated[
        int, typer.Option(metavar="N", help="Frames to label for the learning curve; 0 for none.")
    ] = 100,
    test_drives: HeldOutDrivesOption = None,
    clip_frames: ClipFramesOption = None,
    region_size: RegionSizeOption = None,
    propagate: PropagateFlag = None,
    no_labels: NoLabelsFlag = False,
    columns: dataset.ColumnsOption = None,
    topic: dataset.TopicOption = None,
    sweeps: dataset.SweepsOption = None,
    label_map: dataset.LabelMapOption = None,
    seed: general.SeedOption = 0,
) -> None:
    """Create a campaign in a new directory, on the scans in DATA."""
    from dal3d.data.labelling import get_tool_class
    from dal3d.loop import Strategy
    from dal3d.loop.campaign import DEFAULT_LEARNERS, Campaign
    from dal3d.loop.campaign.config import build_learner

    tool = tool.strip().lower()
    learner = learner or DEFAULT_LEARNERS[get_tool_class(tool).labels]
    campaign = Campaign.start(
        directory,
        data,
        tool,
        build_learner(learner, preset, training.parse_learner_settings(settings, sensor)),
        classes=None if classes is None else _parse_class_names(classes),
        strategy=Strategy().with_overrides(strategy, passes, members),
        candidates=candidates,
        test_frames=test_frames,
        test_drives=test_drives or (),
        labels=not no_labels,
        clip_frames=clip_frames,
        region_size=region_size or None,
        propagate=bool(propagate),
        columns=columns,
        topic=topic,
        sweeps=sweeps,
        label_map=label_map,
        seed=seed,
    )
    with campaign:
        class_names = ", ".join(campaign.config.class_names)
        model = learner if campaign.config.has_learner else "an outside model"
        print(f"Started {directory}: {model}, with {tool} for {class_names}.")
        status = campaign.status()
        print_status(status, campaign.config.labels)
    if not status.counts["pool"]:
        log_message(
            "All frames have labels. Add drives, or start a trial campaign with --no-labels."
        )


def add_data(
    directory: CampaignArgument,
    data: Annotated[
        Path | None, typer.Argument(metavar="DATA", help="An additional directory or recording.")
    ] = None,
    name: Annotated[
        str, typer.Option(metavar="TEXT", help="The prefix of its frame ids; by default its name.")
    ] = "",
    no_labels: NoLabelsFlag = False,
    columns: dataset.ColumnsOption = None,
    topic: dataset.TopicOption = None,
    sweeps: dataset.SweepsOption = None,
    label_map: dataset.LabelMapOption = None,
    test_drives: HeldOutDrivesOption = None,
    test_frames: Annotated[
        int, typer.Option(metavar="N", help="Test frames to label from each --test-drive.")
    ] = 20,
) -> None:
    """Register new drives and labels.

    It searches the campaign's data directories, and DATA.
    """
    with open_campaign(directory) as campaign:
        previous_held_out_count = len(campaign.get_held_out())
        new_ids, summary = campaign.add(
            data,
            name=name,
            labels=not no_labels,
            columns=columns,
            topic=topic,
            sweeps=sweeps,
            label_map=label_map,
            test_drives=test_drives or (),
            test_frames=test_frames,
        )
        held_out_count = len(campaign.get_held_out()) - previous_held_out_count
    id_range = f", from {new_ids[0]} on" if new_ids else ""
    print(f"Added {format_count(len(new_ids), 'frame')}{id_range}.")
    if held_out_count:
        frames = format_count(held_out_count, "frame")
        print(f"Held out {frames}: test drives, and copies or neighbours of test frames.")
    if imported_ids := summary.labelled + summary.corrected:
        print(f"Imported the labels of {format_count(len(imported_ids), 'frame')}.")


def add_classes(
    directory: CampaignArgument,
    names: Annotated[str, typer.Argument(metavar="A,B,...", help="The new classes.")],
) -> None:
    """Add classes to annotate."""
    with open_campaign(directory) as campaign:
        campaign.add_classes(_parse_class_names(names))
        print(f"The classes are now {', '.join(campaign.config.class_names)}.")
        if labelled_count := len(campaign.get_labelled_frame_ids()):
            log_message(
                f"{format_count(labelled_count, 'frame')} had labels already. Correct and "
                "re-import those that contain a new class, or the model learns to ignore it."
            )


def change_settings(
    directory: CampaignArgument,
    sensor: training.SensorOption = None,
    settings: training.LearnerSettingsOption = None,
    strategy: SelectorOption = None,
    passes: PassesOption = None,
    members: MembersOption = None,
    region_size: RegionSizeOption = None,
    propagate: PropagateFlag = None,
) -> None:
    """Change the settings of the learner, strategy or regions.

    Other settings are kept unless they conflict: --passes and --members clear each other.
    """
    overrides = training.parse_learner_settings(settings, sensor)
    if not overrides and {strategy, passes, members, region_size, propagate} == {None}:
        raise ValueError(
            "no change specified; pass one, such as --set steps=5000 or --strategy greedy"
        )
    with open_campaign(directory) as campaign:
        old_strategy = campaign.config.strategy
        new_strategy = old_strategy.with_overrides(strategy, passes, members)
        campaign.change(new_strategy, region_size=region_size, propagate=propagate, **overrides)
        config = campaign.config
        selector = config.to_loop_config().strategy.select
    old_options, new_options = _format_options(old_strategy), _format_options(new_strategy)
    print(f"Batches are picked by {', '.join([selector, *new_options.values()])}.")
    if region_size is not None:
        print(f"A pick is {f'a column of {region_size:g} m' if region_size else 'a whole frame'}.")
    if propagate is not None:
        print(f"Labels are {'' if propagate else 'not '}propagated to neighbouring scans.")
    if cleared := [text for name, text in old_options.items() if name not in new_options]:
        print(f"Cleared {', '.join(cleared)}, which would conflict with the change.")
    if overrides or propagate is not None:
        print("The new settings apply from the next training, once there are new labels.")


def move_data(directory: CampaignArgument, data: dataset.DataArgument) -> None:
    """Record DATA as the new path of a data directory."""
    with open_campaign(directory) as campaign:
        campaign.move(data)
    print(f"The scans are now read from {data}.")


def _format_options(strategy: "Strategy") -> dict[str, str]:
    """Map each explicitly set option of `strategy` to the text `name=value`."""
    members = {"members": strategy.members} if strategy.members > 1 else {}
    options = {**strategy.options, **strategy.scoring, **members}
    return {name: f"{name}={value}" for name, value in options.items()}


def _parse_class_names(text: str) -> list[str]:
    return text.replace(";", ",").strip(", ").split(",")
