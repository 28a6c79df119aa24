"""An entry of the default list that names no test would silently take a kernel out of every run."""

import importlib
import re
import unittest

from absl.testing import parameterized

from pallas_gemm._formats import FORMATS
from tests import default_list


def cases(entry):
    """The arguments of each."""
    tests = getattr(importlib.import_module(entry.module), entry.tests)
    methods = unittest.defaultTestLoader.getTestCaseNames(tests)
    return [default_list.arguments(tests, method) for method in methods if entry.names(tests, method)]


class DefaultListTest(parameterized.TestCase):
    def test_every_entry_names_a_test(self):
        self.assertNotEmpty(default_list.entries())
        self.assertEmpty([entry for entry in default_list.entries() if not cases(entry)])

    @parameterized.parameters("EmulatedHopperQuantizedTest", "EmulatedSkinnyDecodingTest", "QuantizedEmulatedTest")
    def test_each_mosaic_backend_decodes_every_encoding_with_every_type_of_scale(self, tests):
        listed = [case for entry in default_list.entries() if entry.tests == tests for case in cases(entry)]
        words = set(re.findall(r"\w+", " ".join(listed)))
        kinds = {name: (format.encoding.name, format.scale_dtype) for name, format in FORMATS.items()}
        self.assertEqual({kind for name, kind in kinds.items() if name in words}, set(kinds.values()))

    @parameterized.parameters(
        ("test_types_and_layouts", 6),
        ("test_types_and_layouts dtype=float16", 2),  # Not bfloat16 too.
        ("test_types_and_layouts float16 transpose_rhs=True", 1),
        ("test_types_and_layouts float64", 0),
        ("test_types", 0),
    )
    def test_terms_narrow_an_entry(self, line, count):
        [entry] = default_list.parse(f"contract/test_dense.py XlaDenseTest\n  {line}  # A comment.")
        self.assertLen(cases(entry), count)
