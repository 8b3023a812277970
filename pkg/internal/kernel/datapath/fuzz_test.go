package datapath

import (
	"bytes"
	"slices"
	"testing"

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
