package gate

import (
	"slices"
	"testing"
	"time"
)

const limit = 25 * time.Millisecond

// feeder gives one of two loops a sample every 20 ms.
type feeder struct {
	delays
	now time.Time
}

func newFeeder() *feeder {
	return &feeder{delays{limit: limit, averages: make([]time.Duration, 2)}, time.Unix(1e9, 0)}
}

func (f *feeder) feed(samples ...time.Duration) {
	for _, sample := range samples {
		f.now = f.now.Add(20 * time.Millisecond)
		f.add(1, sample)
		f.review(f.now)
	}
}

func times(count int, pattern ...time.Duration) []time.Duration { return slices.Repeat(pattern, count) }

func TestWhenTheRelayIsBehind(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		samples []time.Duration
		behind  bool
	}{
		"busy but prompt":            {times(1000, 20*ms), false},
		"one long stall":             {times(1, time.Minute), false},
		"a stall now and then":       {times(100, append(times(20, 0), time.Second)...), false},
		"three stalls in a row":      {times(3, time.Second), true},
		"a standing queue":           {times(15, 35*ms), true},
		"throttled in every period":  {times(10, 80*ms, 0), true},
		"better, but not yet prompt": {append(times(3, time.Second), times(1000, 10*ms)...), true},
		"prompt again":               {append(times(3, time.Second), times(30, 0)...), false},
	} {
		f := newFeeder()
		f.feed(c.samples...)
		if f.behind != c.behind {
			t.Errorf("%s: behind is %t", name, f.behind)
		}
	}
}

func TestTheRestDoublesUntilTheRelayHasKeptUp(t *testing.T) {
	f := newFeeder()
	expectRest := func(want time.Duration) {
		t.Helper()
		f.feed(times(3, time.Second)...)
		began := f.changed
		for i := 0; f.behind && i < 1000; i++ {
			f.feed(0)
		}
		if rest := f.now.Sub(began); rest != want {
			t.Fatalf("the lane stayed closed for %s, want %s", rest, want)
		}
	}
	for _, seconds := range []float64{0.5, 1, 2, 4, 8, 8} {
		expectRest(time.Duration(seconds * float64(time.Second)))
	}
	f.now = f.now.Add(calmTime)
	expectRest(firstRest)
}
