"""Reading Xe assembly, on a listing small enough to count by eye."""

from benchmarks.xe.assembly import Listing

TEXT = """
_0_001:
(W)     mov (1|M0)      r3.0<1>:d   0:w
_0_002:
(W)     load.ugm.d32x64t.a64 (1|M0)  r4:4   [r3:1]     {I@2,$5} // desc:0x240F580 // $107
        load.ugm.d32.a64 (16|M0)     r8:1   [r10:2]    {$6}
        dp4a (16|M0)    r20.0<1>:d  r20.0<1;0>:d  r4.0<1;0>:ud  r9.0<0>:d  {$5.dst}
        load.ugm.d16u32.a64 (16|M0)  r9:1   [r12:2]    {$7}
        dp4a (16|M0)    r21.0<1>:d  r21.0<1;0>:d  r8.0<1;0>:ud  r9.0<0>:d  {$6.dst}
(W&f1.1) jmpi           _0_002
        mad (16|M0)     r22.0<1>:f  r22.0<1;0>:f  r20.0<1;0>:f  r9.0<1>:f
(W&f1.0) jmpi           _0_001
"""


def test_the_innermost_loop_is_counted():
    (loop,) = Listing(TEXT, "").loops
    assert (len(loop), loop.unit, loop.products) == (6, "dp4a", 2 * 16 * 4)
    assert (loop.loaded, loop.load_width, loop.in_flight) == (256 + 64 + 32, 256, 256 + 64)


def test_faults_come_from_the_notes():
    assert Listing(TEXT, "slm_size: 65536").faults == []
    assert len(Listing(TEXT, "slm_size: 65537\nspill_size: 64").faults) == 2
