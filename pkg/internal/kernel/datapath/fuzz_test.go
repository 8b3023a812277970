package datapath

import (
	"bytes"
	"cmp"
	"slices"
	"testing"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// fuzzRig has flows in both lanes, and seeds the fuzzer with damaged copies of their packets.
type fuzzRig struct {
	*rig
	// marks holds the frontends' addresses, and the parts of labels that name a flow.
	marks [][]byte
}

func newFuzzRig(f *testing.F) fuzzRig {
	r, g := fuzzRig{rig: newRig(f)}, newGenerator()
	r.openRelay()
	var seeds [][]byte
	for range 6 {
		way := g.route(r.rig, g.protocol(), []model.Lane{model.Direct, model.Relay}[g.IntN(2)])
		way.first.payload = g.bytes(32)
		seeds = append(seeds, way.first.frame(), way.first.unreachable(way.frontend.Addr()))
		seeds = append(seeds, way.first.fragments(1, 24)...)

		c := r.splice(g)
		request, label := c.client.say(0, 0, "hello").frame(), r.find(c.route).ToEndpoint.Label
		seeds = append(seeds, request, c.endpoint.say(0, 0, "hello").frame(), slices.Concat(label[:], request[12:]))
		r.marks = append(r.marks, way.frontend.Addr().AsSlice(), c.frontend.Addr().AsSlice(), label[4:])
	}
	for _, seed := range seeds {
		f.Add(seed)
		for range 10 {
			damaged := bytes.Clone(seed)
			damaged[g.IntN(len(damaged))] = byte(g.Uint32())
			f.Add(damaged)
		}
	}
	return r
}

func (r fuzzRig) concerns(frame []byte) bool {
	return slices.ContainsFunc(r.marks, func(mark []byte) bool { return bytes.Contains(frame, mark) })
}

// Whatever passes a link keeps its size, and is left alone unless it concerns a Service.
func fuzzLink(f *testing.F, hooks ...hook) {
	r := newFuzzRig(f)
	f.Fuzz(func(t *testing.T, frame []byte) {
		for _, at := range hooks {
			got, err := r.try(at, frame)
			if err == nil && (len(got.frame) != len(frame) || !r.concerns(frame) && !got.isUntouched(frame)) {
				t.Errorf("verdict %d, priority %#x, and % x", got.verdict, got.priority, got.frame)
			}
		}
	})
}

func FuzzIngress(f *testing.F) { fuzzLink(f, arriving) }

func FuzzEgress(f *testing.F) { fuzzLink(f, forwarded, fromNode) }

// A frame from the relay resumes on its flow's link or is dropped. None enters the node by the relay's link.
func FuzzReturn(f *testing.F) {
	r := newFuzzRig(f)
	f.Fuzz(func(t *testing.T, frame []byte) {
		got, err := r.try(fromRelay, frame)
		if err == nil && got.verdict != drop && (got.verdict != redirect || !r.concerns(frame)) {
			t.Errorf("verdict %d, and % x", got.verdict, got.frame)
		}
	})
}

// announced reads a SYN's options as RFC 9293 and RFC 7323 describe them.
// relayable is false with a signature or Multipath TCP.
func announced(options []byte) (a contract.Announcement, relayable bool) {
	relayable = true
	for len(options) >= 2 && options[0] != 0 {
		kind, size := options[0], int(options[1])
		switch {
		case kind == 1:
			size = 1
		case size < 2 || size > len(options):
			return a, relayable
		case kind == 2 && size == 4:
			a.MSS = be.Uint16(options[2:])
		case kind == 3 && size == 3:
			a.Scales, a.Scale = true, min(options[2], 14)
		case kind == 4 && size == 2:
			a.SACK = true
		case kind == 8 && size == 10:
			a.Timestamps = true
		case kind == 19, kind == 29, kind == 30:
			relayable = false
		}
		options = options[size:]
	}
	return a, relayable
}

// The relay's sockets take their options from what eBPF has read, so that must be what the peer reads.
func FuzzTCPOptions(f *testing.F) {
	r, g := newRig(f), newGenerator()
	c := g.connection(r)
	f.Add(c.first.options)
	f.Add([]byte{2, 4, 5, 180, 1, 3, 3, 200, 1, 1, 4, 2})
	f.Add([]byte{1, 1, 1, 30, 4, 1, 1, 0})
	f.Add(append(bytes.Repeat([]byte{1}, 35), 1, 2, 4, 2, 0))
	f.Add([]byte{2, 0, 8, 10})
	f.Fuzz(func(t *testing.T, options []byte) {
		r.t = t
		r.openRelay()
		opening := c.first
		opening.seq, opening.options = g.Uint32(), options[:min(len(options), 40)&^3]
		if _, err := r.try(arriving, opening.frame()); err != nil {
			t.Fatal(err)
		}
		want, relayable := announced(opening.options)
		defaultMSS := map[bool]uint16{true: 536, false: 1220}[opening.from.Addr().Is4()]
		want.ISN, want.Window, want.MSS = opening.seq, opening.window, cmp.Or(want.MSS, defaultMSS)
		var event contract.Handshake
		if held := r.kernel.NextHandshake(&event); held != relayable || held && event.Client != want {
			t.Errorf("% x: held is %t with %+v, want %t with %+v", opening.options, held, event.Client, relayable, want)
		}
	})
}
