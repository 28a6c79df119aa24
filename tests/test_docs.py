"""Runs the manual's examples. A block marked `py`, and not `python`, is a signature or a fragment."""

import contextlib
import io
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from absl.testing import parameterized

ROOT = pathlib.Path(__file__).parents[1]
PAGES = sorted(ROOT.glob("docs/*.md"))


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


@pytest.mark.slow
class DocsTest(parameterized.TestCase):
    def test_readme_example(self):
        names = {}
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(examples(ROOT / "README.md"), names)
        for name, shape, value in (("y", (100, 512), 256), ("h", (100, 256), 256**2), ("z", (100, 512), 256)):
            np.testing.assert_array_equal(names[name], np.full(shape, value))
        self.assertIn("E=3 M=100 N=512 K=256", printed.getvalue())

    @parameterized.named_parameters((page.stem, page) for page in PAGES if examples(page))
    def test_examples(self, page):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
        done = subprocess.run([sys.executable, "-c", examples(page)], env=environment, capture_output=True, text=True)
        self.assertEqual(done.returncode, 0, done.stderr)

    def test_links_lead_somewhere(self):
        for page in (ROOT / "README.md", *PAGES):
            for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
                target = page.parent / name if name else page
                self.assertTrue(target.exists(), f"{page.name} links to {name}")
                if anchor:
                    headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                    self.assertIn(anchor, [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings])
