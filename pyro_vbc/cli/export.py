"""pyro-vbc export"""

import os

from pyro_vbc.cli.arguments import Export
from pyro_vbc.cli.outputs import check_output_file
from pyro_vbc.cli.reading import costs_from
from pyro_vbc.errors import InputError
from pyro_vbc.serving.export import check_destination, to_mlflow
from pyro_vbc.store import folder as store
from pyro_vbc.store import onnx


def run(args: Export) -> None:
    if not (args.onnx or args.mlflow):
        raise InputError("say what to write: --onnx FILE, --mlflow DIR, or both")
    if args.mlflow:
        check_destination(args.mlflow)
    predictor = store.load(args.run, "cpu", **args.own_parts)
    costs = costs_from(args.costs, predictor.task)
    if args.onnx:
        check_output_file(args.onnx, args, predictor)
        onnx.to_onnx(predictor, args.onnx, args.coverage, args.max_error, costs)
        print(f"Wrote {args.onnx}")
        if args.max_error is not None:
            print(onnx.LEFT_TO_CALLER)
    if args.mlflow:
        max_error = 0.02 if args.max_error is None else args.max_error
        coverage = 0.9 if args.coverage is None else args.coverage
        own_parts = {kind: file for kind, file in args.own_parts.items() if file}
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # an export should reach no network
        to_mlflow(predictor, args.mlflow, max_error, coverage, own_parts, costs)
        print(f"Wrote {args.mlflow}, which accepts rows at an error rate of at most {max_error:g}")
