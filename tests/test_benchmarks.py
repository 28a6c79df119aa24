"""The benchmarks' own logic, on small shapes. No other library's kernel runs here."""

import contextlib
import functools
import io
from unittest import mock

import numpy as np
import pytest
from absl.testing import parameterized

import pallas_gemm as pg
from benchmarks import against_peers, chart, decode_step, moe, peers, product_peers
from benchmarks.blocks import Block
from benchmarks.results import Result, mean_ratios, report
from pallas_gemm.cli._cases import Case
from pallas_gemm.cli._measure import OURS, xla


def with_errors(function, *args):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return function(*args), errors.getvalue()


class RatioTest(parameterized.TestCase):
    def test_a_case_without_a_peer_has_no_ratio(self):
        results = [Result("a", "", {OURS: 1.0, "p": 4.0, "q": 2.0}), *(Result(name, "", {OURS: 1.0}) for name in "ab")]
        self.assertEqual(mean_ratios(results), {"a": 2.0})
        self.assertEqual(results[2].cells(), ["b", "", "1", "none ran", "-"])
        self.assertNotIn("b: ", report(results))

    @parameterized.parameters(("p", 0.5, 2.0), ("p", np.nan, 2.0), (OURS, 0.5, None))
    def test_a_wrong_contestant_loses_its_time(self, wrong, error, ratio):
        times = {OURS: 2.0, "p": 1.0, "q": 4.0}
        result, said = with_errors(Result.checked, "a", "", times, dict.fromkeys(times, 0.0) | {wrong: error}, 0.01)
        self.assertEqual((result.ratio, result.is_right), (ratio, wrong != OURS))
        self.assertIn(f"wrong result: {wrong}", said)

    def test_only_peers_that_run_are_timed(self):
        refusing = mock.Mock(side_effect=ValueError("K is odd"))
        libraries = {"there": "json", "absent": "no_such_library"}
        entrants = {
            "good": functools.partial(peers.entered, "there", xla),
            "refusing": functools.partial(peers.entered, "there", refusing),
            "absent": functools.partial(peers.entered, "absent", xla),
        }
        with mock.patch.dict(peers.MODULES, libraries), mock.patch.object(against_peers, "PEERS", entrants):
            [result], said = with_errors(against_peers.against_peers, [Case("grouped", 9, 8, 7, experts=2)], False)
        self.assertCountEqual(result.microseconds, [OURS, "good"])
        self.assertIn("there is left out: ValueError: K is odd", said)

    def test_padding_gives_each_group_whole_tiles(self):
        layout = product_peers.padded([3, 0, 2, 1], 2)
        self.assertEqual(layout.rows.tolist(), [0, 1, 2, 6, 3, 4, 5, 6])
        self.assertEqual(layout.experts.tolist(), [0, 0, 0, 0, 2, 2, 3, 3])
        self.assertEqual(layout.places.tolist(), [0, 1, 2, 4, 5, 6])


class StoredRunTest(parameterized.TestCase):
    def test_the_manual_and_the_chart_show_it(self):
        run, drawing = chart.Run.load(chart.STORED), chart.CHART.read_text()
        self.assertIn(run.table(), (chart.ROOT / "docs/performance.md").read_text())
        means = [f">{mean:.2f}<" for mean in mean_ratios(run.results).values()]
        self.assertContainsInOrder([*means, run.card, run.commit], drawing)

    def test_each_row_can_be_measured_again(self):
        cases = {(case.family, case.shape) for case in (*against_peers.MODELS, *moe.MODELS, *moe.TRAINING)}
        self.assertContainsSubset([(row.family, row.shape) for row in chart.Run.load(chart.STORED).results], cases)


@pytest.mark.exhaustive
class ProgramTest(parameterized.TestCase):
    @parameterized.parameters(
        {},
        {"backward": True},
        {"backward": True, "recipe": "fp8"},
        {"w_format": "fp8_128x128", "x_format": "fp8_1x128"},
    )
    def test_block(self, **options):
        self.assertTrue(moe.measure(Block(4, 2, 16, 128, 128, **options)).result.is_right)

    def test_kept_memory_leaves_out_the_arguments(self):
        block = Block(16, 2, 16, 128, 128, backward=True)
        pre_activations, w_out = 2 * (16 * 2) * 256, 2 * 16 * 128 * 128
        self.assertBetween(1e6 * moe.measure(block).megabytes[OURS], pre_activations, w_out)

    @parameterized.parameters(True, False)
    def test_decode_step_checks_its_result(self, is_right):
        block = Block(4, 2, 2, 128, 64)
        with mock.patch.object(pg, "moe", pg.moe if is_right else lambda x, *args, **kwargs: -x / 2):
            results, _ = with_errors(decode_step.measure, block, decode_step.make_layers(block, 2))
        self.assertEqual([result.is_right for result in results], [is_right] * 2)
