package takeover

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/netlab"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

const (
	stateDirVariable = "TAKEOVER_TEST_STATE_DIR"
	patience         = 30 * time.Second
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(stateDirVariable); dir != "" {
		faultySuccessor(dir, os.Args[1], os.Args[2])
	}
	netlab.Main(m)
}

// faultySuccessor gets as far as the step, and then freezes or dies.
func faultySuccessor(dir, step, fault string) {
	settings := options(dir, "")
	settings.Timeout = 2 * time.Second
	node, err := Join(context.Background(), settings)
	if err == nil {
		_, err = node.Begin(context.Background())
	}
	if err == nil && step == "receive" {
		_, err = node.Receive()
	}
	if err != nil {
		log.Fatal(err)
	}
	if fault == "freezes" {
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
		time.Sleep(patience)
	}
	os.Exit(2)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func checkError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Fatalf("got error %v, want one with %q", err, want)
	}
}

func options(dir, instance string) Options {
	return Options{StateDir: dir, BPFFS: "/", Instance: instance, Log: slog.New(slog.DiscardHandler)}
}

func join(t *testing.T, dir, instance string) *Node {
	t.Helper()
	node, err := Join(t.Context(), options(dir, instance))
	check(t, err)
	t.Cleanup(node.Close)
	return node
}

// daemon is an Incumbent that records its calls.
type daemon struct {
	listeners Listeners
	snapshot  *contract.Snapshot
	exportErr error
	calls     chan string
	served    chan error
	stop      context.CancelFunc
}

func (d *daemon) Yield() (Listeners, error) { d.calls <- "yield"; return d.listeners, nil }
func (d *daemon) Release()                  { d.calls <- "release" }
func (d *daemon) Resume(error)              { d.calls <- "resume" }

func (d *daemon) Export(bool) (*contract.Snapshot, error) {
	d.calls <- "export"
	return d.snapshot, d.exportErr
}

func (d *daemon) serve(t *testing.T, node *Node) *daemon {
	ctx, stop := context.WithCancel(t.Context())
	d.calls, d.served, d.stop = make(chan string, 100), make(chan error, 1), stop
	go func() {
		d.served <- node.Serve(ctx, d)
		close(d.served)
	}()
	t.Cleanup(func() { <-d.served })
	return d
}

func (d *daemon) expect(t *testing.T, calls ...string) {
	t.Helper()
	for _, want := range calls {
		select {
		case got := <-d.calls:
			if got != want {
				t.Fatalf("the owner was told to %s, want %s", got, want)
			}
		case <-time.After(patience):
			t.Fatalf("the owner was never told to %s", want)
		}
	}
}

func takeOver(t *testing.T, node *Node) (Listeners, *contract.Snapshot) {
	t.Helper()
	listeners, err := node.Begin(t.Context())
	check(t, err)
	t.Cleanup(listeners.Close)
	snapshot, err := node.Receive()
	check(t, errors.Join(err, node.Commit()))
	if !node.Owner() {
		t.Fatal("the successor does not own the node")
	}
	return listeners, snapshot
}

func TestEverythingArrives(t *testing.T) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("longer-than-a-socket-address-", 5))
	health, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	check(t, err)
	sent := &contract.Snapshot{State: make([]byte, 3<<20+1)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent.State)
	for i := range 2*descriptorsPerPacket + 1 {
		fd, err := unix.Eventfd(uint(i+1), unix.EFD_CLOEXEC)
		check(t, err)
		sent.Descriptors = append(sent.Descriptors, fd)
	}
	defer closeDescriptors(sent.Descriptors)
	old := (&daemon{listeners: Listeners{"health": health}, snapshot: sent}).serve(t, join(t, dir, ""))
	waiting, err := new(net.Dialer).DialContext(t.Context(), "tcp", health.Addr().String())
	check(t, err)

	listeners, got := takeOver(t, join(t, dir, ""))
	defer closeDescriptors(got.Descriptors)
	old.expect(t, "yield", "export", "release")
	if err := <-old.served; !errors.Is(err, ErrReplaced) {
		t.Errorf("Serve returned %v, want ErrReplaced", err)
	}
	if !bytes.Equal(got.State, sent.State) || len(got.Descriptors) != len(sent.Descriptors) || len(listeners) != 1 {
		t.Fatalf("got %d bytes, %d descriptors and %d listeners, which are not what was sent", len(got.State),
			len(got.Descriptors), len(listeners))
	}
	for i, fd := range got.Descriptors {
		var count [8]byte
		if _, err := unix.Read(fd, count[:]); err != nil || int(count[0])|int(count[1])<<8 != i+1 {
			t.Fatalf("descriptor %d reads %v, %v", i, count, err)
		}
	}
	if err := health.Close(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("closing the owner's copy of the listener gives %v, want it closed already", err)
	}
	accepted, err := listeners["health"].Accept()
	check(t, err)
	if accepted.RemoteAddr().String() != waiting.LocalAddr().String() {
		t.Error("the connection that waited in the listener was lost")
	}
	check(t, errors.Join(accepted.Close(), waiting.Close()))
}

func TestOwnerOutlivesAFaultySuccessor(t *testing.T) {
	for _, c := range []struct {
		step, fault string
		calls       []string
	}{
		{"begin", "dies", []string{"yield", "resume"}},
		{"receive", "dies", []string{"yield", "export", "resume"}},
		{"begin", "freezes", []string{"yield", "resume"}},
		{"receive", "freezes", []string{"yield", "export", "resume"}},
	} {
		t.Run(c.fault+" after "+c.step, func(t *testing.T) {
			dir := t.TempDir()
			owner := new(daemon).serve(t, join(t, dir, ""))
			child := exec.CommandContext(t.Context(), "/proc/self/exe", c.step, c.fault)
			child.Env, child.Stderr = append(os.Environ(), stateDirVariable+"="+dir), os.Stderr
			// A stopped process gets SIGHUP if its group is orphaned, as when the shell that ran the test exits.
			child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			check(t, child.Start())
			owner.expect(t, c.calls...)
			_ = child.Wait()
			if status, _ := child.ProcessState.Sys().(syscall.WaitStatus); c.fault == "freezes" &&
				status.Signal() != unix.SIGKILL {
				t.Errorf("the frozen successor ended with %v, want SIGKILL", child.ProcessState)
			}
			takeOver(t, join(t, dir, ""))
			owner.expect(t, "yield", "export", "release")
		})
	}
}

func greetAs(t *testing.T, dir string, hello header) *wire {
	t.Helper()
	conn, err := rootsock.Dial(t.Context(), "unixpacket", filepath.Join(dir, socketFile))
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	successor := &wire{conn}
	check(t, successor.send(message{header: hello}))
	return successor
}

func TestSuccessorThatOutlivesItsLeaseIsRefused(t *testing.T) {
	dir := t.TempDir()
	owner := new(daemon).serve(t, join(t, dir, ""))
	late := greetAs(t, dir, header{Kind: kindHello, Versions: []int{protocolVersion}})
	owner.expect(t, "yield", "resume")
	answer, err := late.receive(kindListeners)
	check(t, err)
	closeDescriptors(answer.descriptors)
	_, err = late.receive(kindSnapshot)
	checkError(t, err, "refused: wait for export: i/o timeout")
}

func TestUnknownProtocolDisturbsNothing(t *testing.T) {
	dir := t.TempDir()
	owner := new(daemon).serve(t, join(t, dir, ""))
	_, err := greetAs(t, dir, header{Kind: kindHello, Versions: []int{protocolVersion + 1}}).receive(kindListeners)
	checkError(t, err, "speaks takeover protocol 1, not [2]")
	if len(owner.calls) > 0 {
		t.Errorf("the owner was told to %s", <-owner.calls)
	}
}

func TestSuccessorLearnsWhyTheOwnerFailed(t *testing.T) {
	dir := t.TempDir()
	owner := (&daemon{exportErr: errors.New("too much in flight")}).serve(t, join(t, dir, ""))
	successor := join(t, dir, "")
	_, err := successor.Begin(t.Context())
	check(t, err)
	_, err = successor.Receive()
	checkError(t, err, "too much in flight")
	owner.expect(t, "yield", "export", "resume")
}

func TestFrozenOwnerIsNotReplaced(t *testing.T) {
	dir := t.TempDir()
	join(t, dir, "") // and never serves
	successor := join(t, dir, "")
	successor.options.Timeout = 100 * time.Millisecond
	_, err := successor.Begin(t.Context())
	checkError(t, err, "the running daemon does not answer")
}

func TestSuccessorWaitsForAnOwnerThatIsStopping(t *testing.T) {
	dir := t.TempDir()
	owner := join(t, dir, "")
	successor := join(t, dir, "")
	closed := make(chan struct{})
	time.AfterFunc(100*time.Millisecond, func() { owner.Close(); close(closed) })
	if listeners, snapshot := takeOver(t, successor); len(listeners) > 0 || snapshot != nil {
		t.Errorf("got %v and %v from a daemon that stopped", listeners, snapshot)
	}
	<-closed
}

func TestServeFinishesATakeoverBeforeItStops(t *testing.T) {
	dir := t.TempDir()
	owner := new(daemon).serve(t, join(t, dir, ""))
	successor := join(t, dir, "")
	_, err := successor.Begin(t.Context())
	check(t, err)
	owner.stop()
	_, err = successor.Receive()
	check(t, errors.Join(err, successor.Commit()))
	owner.expect(t, "yield", "export", "release")
}

func TestEarlierInstanceYieldsToALiveSuccessor(t *testing.T) {
	dir := t.TempDir()
	join(t, dir, "crashed before the upgrade").Close()
	new(daemon).serve(t, join(t, dir, "old"))
	successor := join(t, dir, "new")
	takeOver(t, successor)
	for _, instance := range []string{"old", "crashed before the upgrade"} {
		if _, err := Join(t.Context(), options(dir, instance)); !errors.Is(err, ErrReplaced) {
			t.Errorf("restart of %q: got %v, want ErrReplaced", instance, err)
		}
	}

	successor.Close()
	old := join(t, dir, "old")
	if !old.Owner() {
		t.Fatal("the old instance did not take a node that had no daemon")
	}
	new(daemon).serve(t, old)
	takeOver(t, join(t, dir, "new"))
}

func TestOvertakenSuccessorStandsBack(t *testing.T) {
	dir := t.TempDir()
	new(daemon).serve(t, join(t, dir, "first"))
	slow, quick := join(t, dir, "second"), join(t, dir, "third")
	takeOver(t, quick)
	if _, err := slow.Begin(t.Context()); !errors.Is(err, ErrReplaced) {
		t.Errorf("got %v, want ErrReplaced", err)
	}
}

func TestRegisterIsBoundedAndSurvivesDamage(t *testing.T) {
	path := filepath.Join(t.TempDir(), instancesFile)
	check(t, os.WriteFile(path, []byte("\x00\x00damaged\n7 \"known\"\r\n"), 0o600))
	var ranks []uint64
	for _, instance := range []string{"known", "", "line\nbreak", "", "line\nbreak"} {
		rank, err := register(path, instance)
		check(t, err)
		ranks = append(ranks, rank)
	}
	if want := []uint64{7, 8, 9, 10, 9}; !slices.Equal(ranks, want) {
		t.Errorf("got ranks %v, want %v", ranks, want)
	}
	for i := range maxInstances + 10 {
		_, err := register(path, fmt.Sprint(i))
		check(t, err)
	}
	text, err := os.ReadFile(path)
	check(t, err)
	if lines := bytes.Count(text, []byte("\n")); lines != maxInstances {
		t.Errorf("%d instances are remembered, want %d", lines, maxInstances)
	}
}

func TestMismatchedDaemonSaysWhyNot(t *testing.T) {
	dir := t.TempDir()
	new(daemon).serve(t, join(t, dir, ""))
	takeOver(t, join(t, dir, "")) // the claim on the namespace must pass along too

	_, err := Join(t.Context(), options(t.TempDir(), ""))
	checkError(t, err, fmt.Sprintf("another daemon serves this network namespace from the state directory %q", dir))

	otherPins := options(dir, "")
	otherPins.BPFFS = "/proc"
	_, err = Join(t.Context(), otherPins)
	checkError(t, err, "use the same --bpffs")

	elsewhere, err := netlab.New("elsewhere")
	check(t, err)
	defer elsewhere.Close()
	joinElsewhere := func(dir string) error {
		return elsewhere.Do(func() error {
			node, err := Join(t.Context(), options(dir, ""))
			if err == nil {
				node.Close()
			}
			return err
		})
	}
	checkError(t, joinElsewhere(dir), "give each its own --state-dir")
	check(t, joinElsewhere(t.TempDir()))
}

func TestCleanup(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	removals := 0
	cleanup := func(dir string) error {
		return Cleanup(dir, slog.New(slog.DiscardHandler), func() error { removals++; return nil })
	}
	owner := join(t, dir, "")
	for _, given := range []string{dir, t.TempDir()} {
		if err := cleanup(given); !errors.Is(err, ErrRunning) || removals > 0 {
			t.Fatalf("beside a daemon: got %v after %d removals, want ErrRunning and none", err, removals)
		}
	}
	owner.Close()
	check(t, errors.Join(cleanup(dir), cleanup(dir)))
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) || removals != 2 {
		t.Errorf("after %d removals the directory gives %v", removals, err)
	}
}

func TestShortMessageLeaksNoDescriptor(t *testing.T) {
	dir := t.TempDir()
	new(daemon).serve(t, join(t, dir, ""))
	reader, writer, err := os.Pipe()
	check(t, err)
	conn, err := rootsock.Dial(t.Context(), "unixpacket", filepath.Join(dir, socketFile))
	check(t, err)
	_, err = conn.Write([]byte(`{"kind":"hello","descriptors":2}`))
	check(t, err)
	_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(int(writer.Fd())), nil)
	check(t, errors.Join(err, writer.Close(), conn.Close(), reader.SetDeadline(time.Now().Add(patience))))
	_, err = io.ReadAll(reader) // ends when the owner has closed its copy
	check(t, errors.Join(err, reader.Close()))
}

func FuzzParseHeader(f *testing.F) {
	f.Add([]byte(`{"kind":"snapshot","descriptors":2,"bytes":10,"fromTheFuture":true}`))
	f.Add([]byte(`{"kind":"snapshot","bytes":-1}`))
	f.Add([]byte(`{"kind":"snapshot","bytes":99999999999}`))
	f.Add([]byte(`{"kind":"refused","reason":"no"}`))
	f.Fuzz(func(t *testing.T, packet []byte) {
		h, err := parseHeader(packet, kindSnapshot)
		if err == nil && (h.Kind != kindSnapshot || uint(h.Bytes) > contract.MaxSnapshotState ||
			uint(h.Descriptors) > maxDescriptors) {
			t.Errorf("accepted %+v", h)
		}
	})
}
