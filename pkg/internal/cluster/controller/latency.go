package controller

import (
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// latencyTracker times endpoint changes from their trigger in the cluster.
type latencyTracker struct {
	started time.Time
	// waiting holds, for each slice, the oldest version that is not served yet.
	waiting map[object.Key]*object.Slice
}

func newLatencyTracker() latencyTracker {
	return latencyTracker{started: time.Now(), waiting: map[object.Key]*object.Slice{}}
}

// note starts to time a slice's change. It skips a deletion, whose trigger-time annotation is that of an earlier
// change, and changes that were triggered before this process started.
func (t *latencyTracker) note(key object.Key, was, now *object.Slice) {
	switch {
	case now == nil:
		delete(t.waiting, key)
	case t.waiting[key] != nil, !now.Triggered.After(t.started):
	case was == nil || !was.Triggered.Equal(now.Triggered):
		t.waiting[key] = now
	}
}

func (t *latencyTracker) report(observer Observer, refused func(model.ServiceName) bool) {
	for key, slice := range t.waiting {
		if !refused(slice.Service) {
			// The trigger time comes from another machine's clock, so skew could make the latency negative.
			observer.Programmed(slice.Family, max(time.Since(slice.Triggered), 0))
			delete(t.waiting, key)
		}
	}
}
