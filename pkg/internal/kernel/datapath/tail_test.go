package datapath

import (
	"testing"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func TestReadingALogCountsWhatWasOverwritten(t *testing.T) {
	log := newRig(t).collection.Maps[bpf.CMapFailures]
	size := log.MaxEntries()
	// The count wraps in the middle of what is written.
	first := -size
	written := first + size + 10
	for sequence := first; sequence != written; sequence++ {
		must(t, log.Put(sequence%size, &bpf.CReport{Sequence: sequence + 1, Reason: 1}))
	}
	for _, c := range []struct {
		from, to   uint32
		read, lost int
	}{
		{written - 20, written, 20, 0},
		{first, written, int(size), 10},
		{first, first + 15, 5, 10},
		{written, written + 1, 0, 1},
		{written, first, 0, 0},
	} {
		if reports, lost := readLog(log, c.from, c.to); len(reports) != c.read || lost != c.lost {
			t.Errorf("%+v: %d are read and %d lost", c, len(reports), lost)
		}
	}
}
