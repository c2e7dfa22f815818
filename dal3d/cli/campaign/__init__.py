"""`dal3d campaign`: registers its subcommands."""

import typer

from dal3d.cli.campaign import configure, frame_states, rounds, status

app = typer.Typer(help="Run active learning with your annotation tool.", rich_markup_mode=None)

app.command("start")(configure.start_campaign)
app.command("add")(configure.add_data)
app.command("add-class")(configure.add_classes)
app.command("set")(configure.change_settings)
app.command("move")(configure.move_data)
app.command("next")(rounds.export_next_batch)
app.command("import")(rounds.import_labels)
app.command("release")(frame_states.release_frames)
app.command("reject")(frame_states.reject_frames)
app.command("restore")(frame_states.restore_frames)
app.command("export")(rounds.export_labelled_frames)
app.command("train")(rounds.train_round)
app.command("evaluate")(rounds.evaluate_model)
app.command("status")(status.show_status)
