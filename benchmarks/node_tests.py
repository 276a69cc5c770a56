"""Run ONNX's own node tests through tilescout.onnx_backend, and print a Markdown table.

    python benchmarks/node_tests.py [OPERATOR ...|all]

The exit status is 1 if any gives a wrong value.
"""

import sys
import warnings
from collections import Counter, defaultdict

import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import tilescout as ts
from tilescout import onnx_backend

OPERATORS = (
    *("MatMul", "Gemm", "Conv", "ConvTranspose", "Attention", "Softmax"),
    *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
    *("TopK", "NonMaxSuppression", "DeformConv", "LSTM", "GRU", "RNN"),
)


def cases(operators):
    """The tests of a single node. The others expand an operator into its definition."""
    with warnings.catch_warnings(action="ignore"):
        collected = collect_testcases()
    single = [case for case in collected if len(case.model.graph.node) == 1 and "_expanded" not in case.name]
    return [case for case in single if "all" in operators or case.model.graph.node[0].op_type in operators]


def outcome(case):
    """("passed", ""), or "refused" or "wrong" with the reason. The tolerances are the test's own."""
    try:
        prepared = onnx_backend.prepare(case.model)
        for inputs, expected in case.data_sets:
            actual = prepared.run(list(map(_array, inputs)))
            Runner.assert_similar_outputs(list(map(_array, expected)), actual, case.rtol, case.atol)
    except ts.Error as error:
        return "refused", " ".join(str(error).split())
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())
    return "passed", ""


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def main():
    counts, notes = defaultdict(Counter), []
    for case in cases(sys.argv[1:] or OPERATORS):
        result, reason = outcome(case)
        counts[case.model.graph.node[0].op_type][result] += 1
        if reason:
            notes.append(f"- `{case.name}`, {result}: {reason[:300]}")
    counts["all"] = sum(counts.values(), Counter())
    print(f"onnx {onnx.__version__}\n\n| operator | passed | refused | wrong |\n|---|--:|--:|--:|")
    for operator, count in counts.items():
        print(f"| {operator} | {count['passed']} | {count['refused']} | {count['wrong']} |")
    print("", *notes, sep="\n")
    return int(counts["all"]["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
