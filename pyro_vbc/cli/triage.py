"""pyro-vbc triage add, ask, tell, status and answers"""

import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from pyro_vbc.cli.arguments import (
    ModelFlags,
    TriageAdd,
    TriageAnswers,
    TriageAsk,
    TriageStatus,
    TriageTell,
    flat,
)
from pyro_vbc.cli.outputs import check_output_file
from pyro_vbc.cli.reading import read_options_from
from pyro_vbc.data.readers import sources
from pyro_vbc.data.readers.class_lists import read_classes
from pyro_vbc.errors import InputError, warn
from pyro_vbc.estimator import VBClassifier
from pyro_vbc.triage import label_studio, progress, round_files
from pyro_vbc.triage.database import is_made
from pyro_vbc.triage.ledger import Ledger
from pyro_vbc.triage.report import write_report
from pyro_vbc.triage.settings import DEFAULT_MAX_ERROR, classifier_of
from pyro_vbc.triage.work import Triage, record


def run(args: Any) -> None:
    if not isinstance(args, TriageAdd) and not is_made(args.work):
        raise InputError(f"{args.work} holds no work: start one with triage add")
    _COMMANDS[type(args)](args)


def _add(args: TriageAdd) -> None:
    target = (args.target,) if args.target else ()
    # People see the ignored columns, and the answers keep them. Only the model does not read them.
    ignored = flat(args.ignore)
    options = replace(
        read_options_from(args, target),
        labelled=bool(target),
        ignore=ignored,
        subgroups=ignored,
        categorical=(*flat(args.categorical), *target),
    )
    examples = sources.read_for_training(args.data, options)[0]
    max_error = args.max_error if args.max_error is not None or is_made(args.work) else DEFAULT_MAX_ERROR
    work = Triage(args.work, _classifier(args), max_error)
    ids = work._add(examples if target else replace(examples, labels=None))
    _say(f"Added {len(ids):,} rows, with the ids {ids[0]} to {ids[-1]}.")


def _classifier(args: TriageAdd) -> VBClassifier | None:
    """None if the flags ask for nothing."""
    usual = asdict(ModelFlags())
    given = {field.name: getattr(args, field.name) for field in fields(ModelFlags) if field.name != "ignore"}
    given = {name: value for name, value in given.items() if value != usual[name]}
    if args.run:
        own_parts: dict[str, Any] = {
            kind: Path(given.pop(kind)) for kind in ("guide", "prior", "likelihood") if kind in given
        }
        if given.keys() - {"device"}:
            raise InputError(f"--run has its own settings: leave --{next(iter(given)).replace('_', '-')} out")
        return VBClassifier.load(args.run, args.device, **own_parts)
    if args.classes:
        given["classes"] = read_classes(args.classes)
    if "seed" in given:
        given["random_state"] = given.pop("seed")
    return VBClassifier(**given) if given else None


def _ask(args: TriageAsk) -> None:
    _check_new(args.out, args, (".csv", ".json"))
    own_parts = {kind: part for kind, part in args.own_parts.items() if part}
    todo = Triage(args.work, classifier_of(args.work, own_parts)).ask(args.count)
    if not len(todo):
        _say("Every row has its answer, so nothing was written.")
        return
    with Ledger.of(args.work) as ledger:
        if args.out.suffix.lower() == ".csv":
            round_files.write_rows(args.out, ledger, args.work, todo.index.to_numpy())
            advice = "Fill in the column 'label', with ? where nobody can tell."
        else:
            form = label_studio.write_tasks(args.out, ledger, args.work, todo.index.to_numpy())
            advice = f"Import them into Label Studio. {form} has the labelling interface."
    _say(f"Wrote {len(todo):,} rows to {args.out}. {advice}")


def _tell(args: TriageTell) -> None:
    if not args.file.is_file():
        raise InputError(f"{args.file} is no file")
    is_export = args.file.suffix.lower() == ".json"
    cells = label_studio.read_export(args.file) if is_export else round_files.read_cells(args.file)
    with Ledger.of(args.work, writes=True) as ledger:
        num_told = ledger.num_told
        note = record(ledger, round_files.new_labels(cells, ledger, args.file))
        said = f"Kept {ledger.num_told - num_told:,} new labels. {progress.describe(progress.status(ledger))}"
    _say(said)
    if note:
        warn(note)


def _status(args: TriageStatus) -> None:
    with Ledger.of(args.work) as ledger:
        print(progress.describe(progress.status(ledger)))
    _say(f"The report is {write_report(args.work, ledger)}")


def _answers(args: TriageAnswers) -> None:
    _check_new(args.out, args, (".csv",))
    with Ledger.of(args.work) as ledger:
        answers = progress.answers(ledger)
        round_files.write_rows(args.out, ledger, args.work, answers.index.to_numpy(), answers)
    _say(f"Wrote {len(answers):,} rows to {args.out}. {(answers['source'] == 'open').sum():,} are open.")


def _check_new(path: Path, args: Any, suffixes: tuple[str, ...]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--out must end in {' or '.join(suffixes)}, and {path} does not")
    if path.is_file():
        raise InputError(f"{path} exists, and may hold labels: choose another --out")
    check_output_file(path, args, None)


def _say(line: str) -> None:
    print(line, file=sys.stderr)


_COMMANDS: dict[type, Any] = {
    TriageAdd: _add,
    TriageAsk: _ask,
    TriageTell: _tell,
    TriageStatus: _status,
    TriageAnswers: _answers,
}
