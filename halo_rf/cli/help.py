"""Static descriptions of the commands: the text of `--help`, and the files that they write."""

from typing import NamedTuple

ALWAYS = "command"  # as a condition in `Command.outputs`: every config sets this key


class Command(NamedTuple):
    """`outputs` maps a condition to the space-separated names of the files written under it.

    A condition is a config key whose value is true, or a part that `parts` includes. A name without
    a suffix is a figure, in PDF and PNG. `{format}` and `{part}` are replaced from the config.
    """

    summary: str
    examples: list[str]
    outputs: dict[str, str]


_TUNING_OUTPUTS = "trials.csv tuning best.yaml"
_CALIBRATION_OUTPUTS = "calibration.csv calibration"

COMMANDS = {
    "groups": Command(
        "Find the groups in a galaxy survey, and estimate their halo masses with intervals.",
        [
            "dataset.path=survey.csv dataset.columns.stellar_mass=logM dataset.columns.cz=CZ",
            "dataset.path=survey.fits selection.halo_mass=200c survey.completeness=0.9 format=fits",
            "dataset.path=survey.csv reference.path=clusters.csv \\\n"
            "      reference.definitions.halo_mass=500c calibrate=true",
        ],
        {
            ALWAYS: "summary.txt galaxy_masses.{format} group_masses.{format}",
            "figures": "sky_map wedge mass_limit mass_function",
            "reference.path": _CALIBRATION_OUTPUTS,
            "dataset.columns.halo_mass": _CALIBRATION_OUTPUTS,
        },
    ),
    "sample": Command(
        "Select halos, report how many each cut removed, and write sample.csv.",
        [
            "dataset=tng100 dataset.path=TNG100-1/output",
            "selection=survey selection.mass_limit=9.5",
            "dataset=table dataset.path=members.csv dataset.columns.group=GroupID",
        ],
        {ALWAYS: "sample.csv"},
    ),
    "train": Command(
        "Cross-validate one model, calibrate its intervals, and register it.",
        [
            "model=smooth features=all_members",
            "model=boosting features=observables tune=true",
            "model=custom model._target_=sklearn.svm.SVR +model.C=3",
            "selection=survey selection.centres=halos",
            "-m 'features.ranks=[1],[1,2],[1,2,7]' model.max_depth=5,11",
        ],
        {
            ALWAYS: "sample.csv metrics.json holdout coverage.csv coverage importances.csv "
            "importances",
            "tune": _TUNING_OUTPUTS,
        },
    ),
    "efs": Command(
        "Score every subset of the features, and register the best of each size.",
        [
            "dataset=tng100 dataset.path=TNG100-1/output",
            "features=top12 efs.max_size=4 'efs.always=[sm1]' efs.register=none",
            "dataset=halos dataset.path=halos.csv target=logM 'features.columns=[a,b,c]'",
            "+experiments=depth",
        ],
        {ALWAYS: "sample.csv efs.csv efs contenders.csv contenders shapley.csv shapley"},
    ),
    "tune": Command(
        "Tune a model's hyperparameters, and write best.yaml for use as tuned=FILE.",
        ["out=tuned", "model=boosting tune.strategy=joint tune.n_trials=60"],
        {ALWAYS: f"sample.csv {_TUNING_OUTPUTS}"},
    ),
    "paper": Command(
        "Generate the paper's tables and figures, and report.html.",
        ["dataset=tng dataset.root=data", "'parts=[table3,fig5]' tuned=tuned/best.yaml"],
        {
            ALWAYS: "sample.csv tables/{part}.csv tables/{part}.md tables/{part}.tex "
            "figures/{part}",
            "table3": "efs.csv",
            "fig5": "efs.csv",
            "report": "verdicts.csv report.html",
        },
    ),
    "compare": Command(
        "Score the estimators and the literature's mass proxies on the same halos.",
        [
            "features=all_members",
            "+dataset@test_dataset=tng100 test_dataset.path=TNG100-1/output",
        ],
        {ALWAYS: "sample.csv compare.csv compare bias.csv"},
    ),
    "predict": Command(
        "Estimate masses, with intervals, for a catalogue of groups. A model is built in.",
        [
            "dataset=table dataset.path=members.csv dataset.columns.ra=RA \\\n"
            "      dataset.columns.dec=DEC dataset.columns.cz=CZ selection.halo_mass=200c",
            "model_uri=models:/NAME/1 dataset=table dataset.path=members.csv",
            "model_uri=models:/NAME/latest dataset=table dataset.path=members.csv \\\n"
            "      dataset.mass_limit=9.5 dataset.definitions.membership=cylinder_1000kpc_1000kms",
        ],
        {ALWAYS: "summary.txt predictions.csv reference.csv reference"},
    ),
    "fetch": Command(
        "Download the required TNG fields, with the API key in TNG_API_KEY.",
        ["dataset=tng dataset.root=data", "dataset=tng100 dataset.root=data selection=survey"],
        {},
    ),
    "ui": Command("Browse runs and models in the MLflow UI, on localhost only.", ["port=5001"], {}),
}

_OPTIONS_HELP = """Overrides are Hydra's: KEY=VALUE, or GROUP=NAME for a file in conf/.
  out=DIR             the output directory
  --cfg job           print every setting, and exit
  -m                  run a job for each value, as in seed=0,1,2
  --config-dir DIR    also read config files from DIR
  --config-name NAME  use DIR/NAME.yaml as the primary config"""


def format_overview() -> str:
    """Return the text of `halo-rf --help`."""
    summaries = "\n".join(f"  {name:<9}{command.summary}" for name, command in COMMANDS.items())
    return (
        "Halo masses from member galaxies, and which members carry the information.\n\n"
        f"Usage: halo-rf COMMAND [overrides]\n\n{summaries}\n\n{_OPTIONS_HELP}\n\n"
        "Examples:\n  halo-rf efs          # on the built-in mock; nothing to download\n"
        "  halo-rf groups dataset.path=survey.csv\n  halo-rf train --help"
    )


def format_command_help(name: str) -> str:
    """Return the text of `halo-rf NAME --help`."""
    command = COMMANDS[name]
    examples = "\n".join(f"  halo-rf {name} {example}" for example in command.examples)
    return (
        f"{command.summary}\n\nUsage: halo-rf {name} [overrides]\n\n{_OPTIONS_HELP}\n\n"
        f"Examples:\n{examples}"
    )
