"""pyro-vbc calibrate"""

from pyro_vbc.cli.arguments import Calibrate, flat
from pyro_vbc.cli.paths import reading_of
from pyro_vbc.errors import InputError, warn
from pyro_vbc.fit.recalibrate import recalibrate
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import reading_for, test_examples, with_groups


def run(args: Calibrate) -> None:
    old = store.load(args.run, args.device, guide=args.guide, prior=args.prior)
    if store.is_taken(args.out) or (args.out / store.CHECKPOINT).exists():
        raise InputError(f"{args.out} already holds a run: choose another --out")
    reading = with_groups(old, reading_for(old, reading_of(args, flat(args.target))))
    examples, own = test_examples(old, args.data, reading)
    if own:
        warn(f"only the run's test rows of {args.data} are used, so measure the new run on other rows")
    new = recalibrate(old, examples, args.false_alarm_rate)
    store.save(new, args.out)
    assert new.record.recalibrated is not None
    before, after = (float(one.network.likelihood.temperature) for one in (old, new))
    moved = not new.network.likelihood.offset.equal(old.network.likelihood.offset)
    print(
        f"Recalibrated on {new.record.recalibrated.rows:,} rows. The temperature goes "
        f"from {before:.2f} to {after:.2f}, and the base rates {'move' if moved else 'stay'}.\n"
        f"Saved in {args.out}. To measure it, run: pyro-vbc evaluate {args.out} --data OTHER_ROWS"
    )
