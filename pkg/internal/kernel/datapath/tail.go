package datapath

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cilium/ebpf"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	// TailInterval is how often to call a Tail's Next.
	TailInterval = 25 * time.Millisecond
	// watchLease is how long eBPF keeps logging after a Tail last renewed its lease. It covers the moment in a
	// takeover when neither daemon writes --flow-log.
	watchLease = 5 * time.Second
	// renewal is how often a Tail renews the lease and reopens the maps, which an upgrade may have replaced.
	renewal = time.Second
	// mostNames bounds the names that a Tail keeps, for the flows that outlive their Service.
	mostNames = 1 << 16
)

// A Tail follows the kernel's logs of failures and of ended flows. While one is being read, eBPF
// logs endings and meters each Service port. It needs no daemon, and any number may run at once.
type Tail struct {
	*Reader
	pinDir  string
	renewed time.Time
	// position counts the reports that have been read or lost. limit is the kernel's count at the end of the last Next.
	// eBPF counts a report before it writes it, so Next reads only up to limit: those reports have had time to be
	// completed.
	position, limit bpf.CTallies
}

// OpenTail starts at the end of the logs. With resume it starts at the position that Remember stored, provided that the
// lease has not run out, so that eBPF is still logging.
func OpenTail(pinDir string, resume bool) (*Tail, error) {
	reader, err := OpenReader(pinDir)
	if err != nil {
		return nil, err
	}
	t := &Tail{Reader: reader, pinDir: pinDir}
	var until uint64
	var remembered bpf.CTallies
	err = errors.Join(t.maps[bpf.CMapTallies].Lookup(uint32(0), &t.limit),
		t.maps[bpf.CMapWatchedUntil].Lookup(uint32(0), &until), t.maps[bpf.CMapLogged].Lookup(uint32(0), &remembered))
	t.position = t.limit
	if resume && kernelTime() < until && remembered != (bpf.CTallies{}) {
		t.position = remembered
	}
	if err = errors.Join(err, t.extendLease()); err != nil {
		return nil, errors.Join(fmt.Errorf("follow the flows: %w", err), t.Close())
	}
	return t, nil
}

func (t *Tail) extendLease() error {
	t.renewed = time.Now()
	return t.maps[bpf.CMapWatchedUntil].Put(uint32(0), kernelTime()+uint64(watchLease))
}

// Renew keeps eBPF logging. Next calls it, so it is only for a reader that is kept from calling Next.
func (t *Tail) Renew() error {
	if time.Since(t.renewed) < renewal {
		return nil
	}
	reader, err := OpenReader(t.pinDir)
	if err != nil {
		return err
	}
	if len(t.names) < mostNames {
		reader.names = t.names
	}
	_ = t.Close()
	t.Reader = reader
	return t.extendLease()
}

// Next returns the events since the last call, oldest first, and counts those that were overwritten
// before they could be read. It leaves out endings unless they are wanted.
func (t *Tail) Next(wantEndings bool) (events []Event, lost int, err error) {
	if err := t.Renew(); err != nil {
		return nil, 0, err
	}
	reports, lost := readLog(t.maps[bpf.CMapFailures], t.position.Failures, t.limit.Failures)
	if wantEndings {
		ended, lostEndings := readLog(t.maps[bpf.CMapEndings], t.position.Endings, t.limit.Endings)
		reports, lost = append(reports, ended...), lost+lostEndings
	}
	boot := bootTime()
	for i := range reports {
		events = append(events, t.describeReport(&reports[i], boot))
	}
	slices.SortStableFunc(events, func(a, b Event) int { return a.Time.Compare(b.Time) })
	t.position = t.limit
	return events, lost, t.maps[bpf.CMapTallies].Lookup(uint32(0), &t.limit)
}

// readLog returns the reports from one count to another that have not been overwritten. The counts wrap.
func readLog(log *ebpf.Map, from, to uint32) (reports []bpf.CReport, lost int) {
	size, due := log.MaxEntries(), to-from
	// The count goes back only when the maps have been replaced by new ones, and then nothing is known to be lost.
	if int32(due) < 0 {
		return nil, 0
	}
	for sequence := to - min(due, size); sequence != to; sequence++ {
		var report, again bpf.CReport
		index := sequence % size
		// eBPF may be overwriting the report. It clears the sequence number first, so a report that has the expected
		// number and reads the same twice is not torn.
		if log.Lookup(&index, &report) == nil && report.Sequence == sequence+1 && log.Lookup(&index, &again) == nil &&
			again == report {
			reports = append(reports, report)
		}
	}
	return reports, int(due) - len(reports)
}

// Remember stores the position, for a later OpenTail with resume.
func (t *Tail) Remember() error { return t.maps[bpf.CMapLogged].Put(uint32(0), &t.position) }
