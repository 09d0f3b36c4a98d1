"""pyro-vbc calibrate"""

from pyro_vbc.calibration.recalibrate import recalibrate
from pyro_vbc.cli.arguments import Calibrate, flat
from pyro_vbc.cli.outputs import check_run_folder
from pyro_vbc.cli.reading import read_options_from
from pyro_vbc.errors import InputError, warn
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import read_options_for, test_examples


def run(args: Calibrate) -> None:
    original = store.load(args.run, args.device, **args.own_parts)
    check_run_folder(args.out, args)
    if store.is_taken(args.out) or (args.out / store.CHECKPOINT).exists():
        raise InputError(f"{args.out} already holds a run: choose another --out")
    read_options = read_options_for(original, read_options_from(args, flat(args.target)))
    examples, is_test_split = test_examples(original, args.data, read_options)
    if is_test_split:
        warn(f"only the run's test rows of {args.data} are used, so measure the new run on other rows")
    renewed = recalibrate(original, examples, args.false_alarm_rate)
    store.save(renewed, args.out)

    assert renewed.record.recalibrated is not None
    before = original.network.likelihood
    after = renewed.network.likelihood
    base_rates = "stay" if after.offset.equal(before.offset) else "move"
    print(
        f"Recalibrated on {renewed.record.recalibrated.rows:,} rows. The temperature goes "
        f"from {float(before.temperature):.2f} to {float(after.temperature):.2f}, "
        f"and the base rates {base_rates}.\n"
        f"Saved in {args.out}. To measure it, run: pyro-vbc evaluate {args.out} --data OTHER_ROWS"
    )
