package lab

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"github.com/sluice-proxy/sluice/internal/netlab"
)

// logTail is how many lines of each log a failed test prints.
const logTail = 40

// crash matches what the Go runtime prints of a data race, a panic or a fault.
var crash = regexp.MustCompile(`(?m)^(WARNING: DATA RACE|panic: |fatal error: )|http: panic serving`)

// Process is a program that runs in the background, with its output in a file.
type Process struct {
	*netlab.Process
	name, logPath string
}

// Spawn starts a program on the host. It is killed when t ends. A data race or
// a panic in its output fails t, and a failed t prints the end of the output.
func (h *Host) Spawn(t TB, program string, args ...string) *Process {
	t.Helper()
	return h.SpawnCommand(t, Command(t, program, args...))
}

// SpawnCommand is Spawn for a command with its own environment or attributes.
func (h *Host) SpawnCommand(t TB, cmd *exec.Cmd) *Process {
	t.Helper()
	program := filepath.Base(cmd.Path)
	log, err := os.CreateTemp(h.lab.Dir, h.Name()+"-"+program+"-*.log")
	Must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	running, err := h.Start(cmd)
	Must(t, err)

	p := &Process{Process: running, name: program + " on " + h.Name(), logPath: log.Name()}
	t.Cleanup(func() {
		p.Kill()
		p.report(t)
	})
	return p
}

func (p *Process) report(t TB) {
	t.Helper()
	log := p.Log()
	switch at := crash.FindStringIndex(log); {
	case at != nil:
		t.Errorf("%s crashed or raced:\n%s", p.name, log[at[0]:min(len(log), at[0]+16<<10)])
	case os.Getenv("SLUICE_LAB_LOGS") != "":
		t.Logf("log of %s:\n%s", p.name, log)
	case t.Failed():
		t.Logf("end of the log of %s:\n%s", p.name, p.tail())
	}
}

// Log returns all that the process has printed.
func (p *Process) Log() string {
	log, _ := os.ReadFile(p.logPath)
	return string(log)
}

func (p *Process) tail() string {
	lines := strings.SplitAfter(p.Log(), "\n")
	return strings.Join(lines[max(0, len(lines)-logTail):], "")
}

// AwaitLog waits for a line that holds all the given texts, and returns it.
func (p *Process) AwaitLog(t TB, texts ...string) string {
	t.Helper()
	var found string
	p.await(t, fmt.Sprintf("to log %q", texts), func() error {
	lines:
		for found = range strings.Lines(p.Log()) {
			for _, text := range texts {
				if !strings.Contains(found, text) {
					continue lines
				}
			}
			return nil
		}
		return errors.New("no such line")
	})
	return found
}

// await is Eventually, but gives up at once when the process exits. Its bound
// is longer, since starting a program takes much CPU.
func (p *Process) await(t TB, what string, check func() error) {
	t.Helper()
	Within(t, 4*Patience, p.name+" "+what, func() error {
		exited := p.Exited()
		err := check()
		if err != nil && exited {
			t.Fatalf("waited for %s %s, but it exited (%v)", p.name, what, p.Wait())
		}
		return err
	})
}

// AwaitExit waits for the process to exit, and returns its status, or -1 if a
// signal ended it.
func (p *Process) AwaitExit(t TB) int {
	t.Helper()
	Eventually(t, p.name+" to exit", func() error {
		if !p.Exited() {
			return errors.New("it still runs")
		}
		return nil
	})
	return exitCode(t, p.Wait())
}

// Stop sends SIGTERM, and fails t unless the process then exits with status 0.
func (p *Process) Stop(t TB) {
	t.Helper()
	if err := p.Terminate(2 * Patience); err != nil {
		t.Fatalf("stop %s: %v", p.name, err)
	}
}

// Freeze suspends the process with SIGSTOP, and waits until it stands still.
func (p *Process) Freeze(t TB) {
	t.Helper()
	p.Signal(syscall.SIGSTOP)
	p.await(t, "to stand still", func() error {
		if state := p.status(t, "State"); state != "T" {
			return fmt.Errorf("its state is %s", state)
		}
		return nil
	})
}

// Thaw lets a frozen process carry on.
func (p *Process) Thaw() { p.Signal(syscall.SIGCONT) }

// Descriptors counts the process's open files.
func (p *Process) Descriptors(t TB) int {
	t.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.PID()))
	Must(t, err)
	return len(entries)
}

// Memory returns the process's resident size in bytes.
func (p *Process) Memory(t TB) int {
	t.Helper()
	kibibytes, err := strconv.Atoi(p.status(t, "VmRSS"))
	Must(t, err)
	return kibibytes << 10
}

// status returns the first word of a field of /proc/PID/status.
func (p *Process) status(t TB, field string) string {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.PID()))
	Must(t, err)
	_, rest, found := strings.Cut(string(status), "\n"+field+":")
	if !found {
		t.Fatalf("%s has no %s", p.name, field)
	}
	return strings.Fields(rest)[0]
}

// Result is what a program left when it exited.
type Result struct {
	Stdout, Stderr string
	// Code is the exit status, or -1 if a signal ended the program.
	Code int
}

func (r Result) String() string {
	return fmt.Sprintf("exit status %d\n%s%s", r.Code, r.Stdout, r.Stderr)
}

// Exec runs a program on the host, fails t unless it succeeds, and returns its output.
func (h *Host) Exec(t TB, program string, args ...string) string {
	t.Helper()
	result := h.TryExec(t, nil, program, args...)
	if result.Code != 0 {
		t.Fatalf("%s %s on %s: %s", program, strings.Join(args, " "), h.Name(), result)
	}
	return result.Stdout
}

// TryExec runs a program that may fail. It is killed after four times Patience.
func (h *Host) TryExec(t TB, stdin io.Reader, program string, args ...string) Result {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 4*Patience)
	defer cancel()
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, Program(t, program), args...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = environment(), stdin, &stdout, &stderr
	code := exitCode(t, h.Run(cmd))
	if crash.MatchString(stderr.String()) {
		t.Errorf("%s on %s crashed or raced:\n%s", program, h.Name(), stderr.String())
	}
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), Code: code}
}

func exitCode(t TB, err error) int {
	t.Helper()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	Must(t, err)
	return 0
}
