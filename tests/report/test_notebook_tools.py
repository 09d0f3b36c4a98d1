import html
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from pyro_vbc import VBClassifier, compare, plot


def test_the_report_shows_itself_and_saves(blobs):
    names = np.array(['<script>"a"', "b", "c"])
    model = VBClassifier(epochs=2, members=2).fit(blobs.x[:300], names[blobs.y[:300]])
    x, y = blobs.x_test[:35], names[blobs.y_test[:35]]
    report = model.report(x, y)
    report.save("report.html")
    page = Path("report.html").read_text("utf-8")
    assert f"right on {model.score(x, y):.1%} of 35 test rows" in page and "<script>" not in page
    assert (
        html.unescape(re.fullmatch(r'<iframe .*srcdoc="([^"]*)"></iframe>', report._repr_html_())[1]) == page
    )
    assert repr(report).startswith("35 test rows")


def test_each_picture_is_drawn_on_the_given_axis(fitted, blobs):
    x, y = blobs.x_test[:39], blobs.y_test[:39]
    axes = Figure().subplots(1, 5)
    assert plot.reliability(fitted, x, y, axes[0]) is axes[0]
    confidences = axes[0].collections[-1].get_offsets()[:, 0]
    assert confidences.min() >= fitted.predict_proba(x).max(1).min() - 1e-5
    plot.ood_curves(fitted, x, 9 * x, axes[1])
    assert axes[1].lines[0].get_xdata()[0] == fitted.ood_threshold_
    plot.ood_curves(fitted, x, 9 * x, axes[2], score="confidence")
    np.testing.assert_allclose(
        axes[2].lines[0].get_xdata(), np.sort(fitted.predict_proba(x).max(1)), atol=1e-4
    )
    angles = plot.class_angles(fitted, x, y, axes[3]).images[0].get_array()
    assert (angles.argmin(1) == np.arange(3)).all()
    dots = plot.embeddings(fitted, x, y, axes[4]).collections
    assert [len(group.get_offsets()) for group in dots] == np.bincount(y).tolist()


def test_compare_gives_the_paired_t_statistic(fitted, blobs):
    other = VBClassifier(epochs=1, members=1).fit(blobs.x[:100], blobs.y[:100])
    x, y = blobs.x_test[:300], blobs.y_test[:300]
    table = compare({"first": fitted, "other": other}, x, y)
    expected = stats.ttest_rel(-other.log_prob(x, y), -fitted.log_prob(x, y)).statistic
    assert table.nll_diff["other"] / table.nll_diff_se["other"] == pytest.approx(expected, rel=1e-3)
    assert table.accuracy_diff.tolist() == pytest.approx([0, other.score(x, y) - fitted.score(x, y)])
