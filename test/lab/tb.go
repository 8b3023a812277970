package lab

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// TB is the part of testing.TB that the lab needs.
type TB interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Main runs a package's tests in private network and mount namespaces.
func Main(m interface{ Run() int }) { netlab.Main(m) }

// Must fails t at once if err is not nil.
func Must(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// Run lends f a TB outside go test, runs its clean-ups and returns its failures.
// Its log lines go to log. Calls may be nested.
func Run(log io.Writer, f func(TB)) error {
	s := &scope{log: log}
	for step := func() { f(s) }; step != nil; step = s.nextCleanup() {
		// Fatalf ends the goroutine, so each step has its own.
		var done sync.WaitGroup
		done.Go(step)
		done.Wait()
	}
	return errors.Join(s.failures...)
}

type scope struct {
	mu       sync.Mutex
	log      io.Writer
	failures []error
	cleanups []func()
}

func (*scope) Helper() {}

func (s *scope) Logf(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	fmt.Fprintf(s.log, format+"\n", args...)
}

func (s *scope) Errorf(format string, args ...any) {
	message := fmt.Sprintf(format, args...)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failures = append(s.failures, errors.New(message))
}

func (s *scope) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

func (s *scope) Failed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.failures) > 0
}

func (s *scope) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}

func (s *scope) nextCleanup() func() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.cleanups) == 0 {
		return nil
	}
	last := s.cleanups[len(s.cleanups)-1]
	s.cleanups = s.cleanups[:len(s.cleanups)-1]
	return last
}
