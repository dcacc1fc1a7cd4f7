"""TensorFlow's private names and native interfaces still are what we take them for."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import tensorflow as tf

from ringreduce.tensorflow import internals

CSRC = Path(__file__).parents[2] / "csrc/tensorflow"
INCLUDE = Path(internals.DIRECTORY, "include")

# Our name for each structure and field of XLA's, whose first two fields we call a header.
LAYOUT = {
    "Version Api_Version": "major:major_version minor:minor_version",
    "Metadata Metadata": "version:api_version traits:traits",
    "MetadataExtension Metadata_Extension": "base.type:extension_base.type metadata:metadata",
    "Span ByteSpan": "data:ptr size:len",
    "Buffer Buffer": "dtype:dtype data:data rank:rank dims:dims",
    "Buffers Args": "size:size items:args",
    "Buffers Rets": "size:size items:rets",
    "Attributes Attrs": "strings:attrs",
    "ErrorArguments Error_Create_Args": "message:message code:errc",
    "StreamArguments Stream_Get_Args": "context:ctx stream:stream",
    "Api Api": "version:api_version create_error:XLA_FFI_Error_Create "
    "register_handler:XLA_FFI_Handler_Register get_stream:XLA_FFI_Stream_Get",
    "Frame CallFrame": "header.extension:extension_start api:api context:ctx arguments:args results:rets "
    "attributes:attrs",
    "Registration<kStages> Handler_Register_Args": "name:name platform:platform traits:traits "
    "handlers[kExecuteStage]:bundle.execute",
}


def test_what_a_trace_can_tell():
    def answers():
        seen.append((internals.is_compiling(), internals.keeps_program_order()))

    seen = []
    answers()
    tf.function(answers).get_concrete_function()
    tf.function(answers, jit_compile=True)()
    with tf.Graph().as_default():
        answers()
    assert seen == [(False, True), (False, True), (True, True), (False, False)]


def test_source_lines_see_through_autograph():
    lines = tf.autograph.experimental.do_not_convert(lambda: seen.extend(internals.source_lines()))

    def rewritten():
        lines()

    seen = []
    tf.function(rewritten).get_concrete_function()
    assert (__file__, rewritten.__code__.co_firstlineno + 1) in seen


def test_ancestry_leads_out_of_a_branch():
    def step(used, unused):
        def branch():
            found.extend(internals.ancestry(result := 2 * used + 1))
            return result

        tf.cond(unused > 0, branch, lambda: used)
        assert [any(each is source for each in found) for source in (used, unused)] == [True, False]

    found = []
    tf.function(step, autograph=False).get_concrete_function(*[tf.TensorSpec([])] * 2)
    assert found


def compiles(source):
    if not (compiler := shutil.which("g++")) or not CSRC.is_dir():
        pytest.skip("needs g++ and the checkout")
    command = [compiler, "-std=c++17", "-fsyntax-only", f"-I{CSRC}", "-isystem", INCLUDE, "-xc++", "-"]
    done = subprocess.run(command, input=source, text=True, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(internals.VERSION < (2, 21), reason="its XLA is refused")
def test_our_copy_of_xlas_structures_matches_its_header():
    lines = ['#include "ffi.h"', '#include "xla/ffi/api/c_api.h"', "using namespace ringreduce::ffi;"]
    lines += ["constexpr int kStages = XLA_FFI_API_MINOR == 2 ? 4 : 5;"]
    lines += ["static_assert(kMetadataExtension == XLA_FFI_Extension_Metadata);"]
    for names, fields in LAYOUT.items():
        ours, theirs = names.split()
        for own, its in (each.split(":") for each in fields.split()):
            lines.append(f"static_assert(offsetof({ours}, {own}) == offsetof(XLA_FFI_{theirs}, {its}));")
    compiles("\n".join(lines))


def test_our_declarations_of_the_c_api_match_its_headers():
    """In the number of arguments, and in the size of each and of the result."""
    names = re.findall(
        r"RINGREDUCE_IMPORT\([^,]+, (TF_\w+)", "".join(map(Path.read_text, CSRC.glob("c_api.h")))
    )
    source = """
        #include "c_api.h"
        #include "tensorflow/c/kernels.h"
        #include "tensorflow/c/ops.h"
        template <class T> constexpr size_t kSize = sizeof(T);
        template <> constexpr size_t kSize<void> = 0;
        template <class R, class... A> auto sizes(R (*)(A...)) -> std::index_sequence<kSize<R>, kSize<A>...>;
        #define SAME(name) \\
          static_assert(std::is_same_v<decltype(sizes(ringreduce::CApi::name)), decltype(sizes(::name))>);
        """
    compiles(source + "\n".join(f"SAME({name})" for name in names))
    assert len(names) > 30
