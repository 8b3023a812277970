package results

import (
	"cmp"
	"context"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"time"
)

// Machine says where and how a run was made.
type Machine struct {
	Date   time.Time `json:"date"`
	Commit string    `json:"commit"`
	Kernel string    `json:"kernel"`
	CPU    string    `json:"cpu"`
	Cores  int       `json:"cores"`
	// Load is the load average of the minute before the run.
	Load string `json:"load"`
	// Versions are by the program's name.
	Versions map[string]string `json:"versions"`
	// Flags are the benchmark's own.
	Flags []string `json:"flags"`
}

const unknown = "unknown"

var (
	cpuModel      = regexp.MustCompile(`(?m)^model name\s*: (.*)`)
	versionNumber = regexp.MustCompile(`\d+\.\d+(\.\d+)?`)
)

// checkout names the commit once, since publishing one suite's figures would make the next suite's checkout dirty.
var checkout = sync.OnceValue(func() string {
	commit, _ := exec.CommandContext(context.Background(), "git", "describe", "--always", "--dirty", "--abbrev=12").Output()
	return cmp.Or(strings.TrimSpace(string(commit)), unknown)
})

// ThisMachine describes the machine and the checkout.
func ThisMachine(flags []string) Machine {
	read := func(path string) string {
		text, _ := os.ReadFile(path) // What is missing shows as unknown.
		return string(text)
	}
	m := Machine{
		Date:     time.Now().UTC().Truncate(time.Second),
		Commit:   checkout(),
		Versions: map[string]string{},
		Flags:    flags,
	}
	m.Describe(read, runtime.NumCPU())
	m.NoteVersion("go", runtime.Version())
	return m
}

// Describe takes the kernel, the processor and the load from files under /proc.
func (m *Machine) Describe(read func(path string) string, cores int) {
	m.Kernel = cmp.Or(versionNumber.FindString(read("/proc/sys/kernel/osrelease")), unknown)
	m.Load, _, _ = strings.Cut(read("/proc/loadavg"), " ")
	m.CPU, m.Cores = unknown, cores
	if match := cpuModel.FindStringSubmatch(read("/proc/cpuinfo")); match != nil {
		m.CPU = match[1]
	}
}

// NoteVersion records the first version number in what a program printed.
func (m *Machine) NoteVersion(program, output string) {
	m.Versions[program] = cmp.Or(versionNumber.FindString(output), unknown)
}
