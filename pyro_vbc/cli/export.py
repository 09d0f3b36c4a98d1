"""pyro-vbc export"""

from pyro_vbc.cli.arguments import Export
from pyro_vbc.cli.paths import check_output
from pyro_vbc.store import folder as store
from pyro_vbc.store import onnx


def run(args: Export) -> None:
    check_output(args.onnx, *args.own_parts.values())
    predictor = store.load(args.run, "cpu", **args.own_parts)
    onnx.to_onnx(predictor, args.onnx, args.coverage)
    print(f"Wrote {args.onnx}")
