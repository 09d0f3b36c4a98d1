"""pyro-vbc export"""

from pyro_vbc.cli.arguments import Export
from pyro_vbc.files import check_writable
from pyro_vbc.runs import exporting, store
from pyro_vbc.runs.parts import Parts


def run(args: Export) -> None:
    check_writable(args.onnx)
    exporting.to_onnx(store.load(args.run, "cpu", Parts.passed_in(args.guide, args.prior)), args.onnx)
    print(f"Wrote {args.onnx}")
