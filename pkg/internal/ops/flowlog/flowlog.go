// Package flowlog turns the kernel's reports of ended and failed flows into lines of JSON, for
// `sluice flows --follow` and for --flow-log. The kernel never waits for it: a reader that falls
// behind loses events, and a line says how many.
package flowlog

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"gopkg.in/natefinch/lumberjack.v2"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// A Follower reads the events of one node.
type Follower struct {
	PinDir string
	Filter *report.Filter
	Owners Owners
	// Node goes into each line, unless it is empty.
	Node string
	// Resume starts where the last Follower with Resume stopped, if that was moments ago. So a takeover leaves no gap
	// in the flow log.
	Resume bool
	// Lost counts the events that were lost, unless it is nil.
	Lost *atomic.Uint64

	// ends counts the ended flows that the filter has selected, for sampling.
	ends uint
}

// Run passes events to the sink until ctx ends, or the sink fails.
func (f *Follower) Run(ctx context.Context, sink *Sink) error {
	tail, err := datapath.OpenTail(f.PinDir, f.Resume)
	if err != nil {
		return err
	}
	defer func() { _ = tail.Close() }()
	ticker := time.NewTicker(datapath.TailInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		events, lost, err := tail.Next(!f.Filter.Failed)
		if err != nil {
			return err
		}
		if len(events) == 0 && lost == 0 {
			continue
		}
		lines := f.lines(ctx, events, lost)
		if f.Resume {
			_ = tail.Remember() // or the next daemon repeats a few lines
		}
		if err := awaitWrite(ctx, sink.write(lines), tail, ticker); err != nil {
			f.countLost(len(lines))
			return err
		}
	}
}

// awaitWrite keeps eBPF logging while a write is stuck. Otherwise the flows that ended meanwhile would not be counted
// as lost.
func awaitWrite(ctx context.Context, done <-chan error, tail *datapath.Tail, ticker *time.Ticker) error {
	for {
		select {
		case err := <-done:
			return err
		case <-ctx.Done():
			return nil
		case <-ticker.C:
			if err := tail.Renew(); err != nil {
				return err
			}
		}
	}
}

func (f *Follower) lines(ctx context.Context, events []datapath.Event, lost int) (lines []report.Event) {
	described, err := Describe(ctx, f.Owners, f.Filter, events)
	if err != nil {
		lost += len(events) // Any of them may have been the pod's.
	}
	f.countLost(lost)
	if lost > 0 {
		lines = append(lines, report.Event{
			Time: time.Now().UTC().Truncate(time.Millisecond), Event: "lost", Lost: lost, Node: f.Node,
		})
	}
	for _, line := range described {
		if line.End != "" && f.Filter.Sample > 1 {
			f.ends++
			if f.ends%f.Filter.Sample != 0 {
				continue
			}
			line.Sample = f.Filter.Sample
		}
		line.Node = f.Node
		lines = append(lines, line)
	}
	return lines
}

func (f *Follower) countLost(events int) {
	if f.Lost != nil {
		f.Lost.Add(uint64(events))
	}
}

// A Sink writes on a goroutine of its own, so that a Follower can stop while a pipe or a disk is stuck.
type Sink struct {
	out io.Writer
	// writing is held while a write is under way.
	writing sync.Mutex
}

// NewSink returns a Sink that writes to out.
func NewSink(out io.Writer) *Sink { return &Sink{out: out} }

// maxFileMiB is the size at which a file is renamed. One such file is kept.
const maxFileMiB = 100

// OpenFile returns a Sink that appends to a file, or for "-" to standard output.
func OpenFile(path string) (*Sink, error) {
	if path == "-" {
		return NewSink(os.Stdout), nil
	}
	// Rotation renames the file, which must not happen to a device or a pipe.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file (write - for standard output)", path)
	}
	file := &lumberjack.Logger{Filename: path, MaxSize: maxFileMiB, MaxBackups: 1}
	_, err := file.Write(nil)
	return NewSink(reopened{file}), errors.Join(err, file.Close())
}

// reopened opens the file anew for each write, since another daemon or logrotate may have renamed it.
type reopened struct{ file *lumberjack.Logger }

func (r reopened) Write(text []byte) (int, error) {
	n, err := r.file.Write(text)
	return n, errors.Join(err, r.file.Close())
}

// write returns at once, with a channel for the outcome.
func (s *Sink) write(lines []report.Event) <-chan error {
	done := make(chan error, 1)
	go func() { done <- s.writeNow(lines) }()
	return done
}

func (s *Sink) writeNow(lines []report.Event) error {
	if len(lines) == 0 {
		return nil
	}
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	for i := range lines {
		if err := encoder.Encode(&lines[i]); err != nil {
			return err
		}
	}
	s.writing.Lock()
	defer s.writing.Unlock()
	_, err := s.out.Write(text.Bytes())
	return err
}
