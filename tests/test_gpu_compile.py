"""What `make gpu-compile` reads from the compiler's output."""

from benchmarks.cross_compiler import _host_control_flow, count

HLO = """
%test (x: f32[4]) -> pred[] {
  ROOT %less = pred[] fusion(%x), kind=kLoop, calls=%fused
}
%body (x: f32[4]) -> f32[4] {
  %copy.1 = f32[4]{0} copy(%x)
  ROOT %sort.1 = f32[4]{0} sort(%copy.1), to_apply=%test
}
%skip (x: f32[4]) -> f32[4] {
  ROOT %same = f32[4]{0} bitcast(%x)
}
ENTRY %main (x: f32[4]) -> (f32[4]) {
  %open = f32[4]{0} while(%x), condition=%test, body=%body
  %fixed = f32[4]{0} while(%open), condition=%test, body=%body, backend_config={"known_trip_count":{"n":"7"}}
  ROOT %branch = (f32[4]{0}) conditional(%p, %x, %x), branch_computations={%skip, %body}
}
"""

THUNKS = """
000: kCommandBuffer [source | next=004 (1)]
    001: kWhile [source | sink]
condition:
        002: kCustomKernel [source | sink]
      body:
        003: kConditional [source | sink]
004: kWhile [prev=000 (1) | sink]
  body:
    005: kCommandBuffer [source | next=007 (1)]
        006: kWhile [source | sink]
    007: kConditional [prev=005 (1) | sink]
"""


def test_launches_and_round_trips():
    assert count(HLO, {"open", "fixed", "branch"}) == (4 + 7 * 2 + 2, 2 + 1)
    assert count(HLO, set()) == (4 + 7 * 3 + 2, 0)


def test_only_control_flow_outside_a_graph_is_the_hosts():
    assert list(_host_control_flow(THUNKS)) == [4, 7]
