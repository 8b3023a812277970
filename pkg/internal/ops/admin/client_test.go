package admin

import (
	"errors"
	"log/slog"
	"testing"
)

func TestAToolThatIsCutOffAsksTheSuccessor(t *testing.T) {
	dir, log := t.TempDir(), slog.New(slog.DiscardHandler)
	listener, err := Listen(dir, nil)
	if err != nil {
		t.Fatal(err)
	}
	asked := make(chan struct{})
	old := Serve(listener, Sources{Status: func() Status {
		close(asked)
		<-t.Context().Done()
		return Status{}
	}}, log)
	inherited, err := old.Export()
	if err != nil {
		t.Fatal(err)
	}
	answered := make(chan error, 1)
	var status Status
	go func() {
		var err error
		status, err = FetchStatus(t.Context(), dir)
		answered <- err
	}()

	select {
	case <-asked:
	case err := <-answered:
		t.Fatalf("the tool did not get as far as the daemon: %v", err)
	}
	closed := old.Close()
	listener, err = Listen(dir, inherited)
	if err = errors.Join(closed, err); err != nil {
		t.Fatal(err)
	}
	next := Serve(listener, Sources{Status: func() Status { return Status{Instance: "next"} }}, log)
	if err := <-answered; err != nil || status.Instance != "next" {
		t.Errorf("the answer came from %q with error %v, want it from the next daemon", status.Instance, err)
	}

	if err := next.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := FetchStatus(t.Context(), dir); !errors.Is(err, ErrNoDaemon) {
		t.Errorf("with both stopped, the error is %v, want ErrNoDaemon", err)
	}
}
