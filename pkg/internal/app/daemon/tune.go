package daemon

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/app/config"
)

const (
	conntrackSettings = "/proc/sys/net/netfilter/nf_conntrack_"
	conntrackBuckets  = "/sys/module/nf_conntrack/parameters/hashsize"
	// mostScaledEntries keeps a machine with very many CPUs from a vast table.
	mostScaledEntries = 1 << 20
	steadyGCPercent   = 50
)

// tuneNode makes the settings that kube-proxy would. sluice does not need them,
// but the rest of the node has come to rely on them.
func tuneNode(c *config.Config, log *slog.Logger) {
	if err := writeNumber("/proc/self/oom_score_adj", c.OOMScoreAdj); err != nil {
		log.Debug("cannot set --oom-score-adj", "error", err)
	}
	if err := TuneConntrack(c.Conntrack); err != nil {
		log.Warn("cannot apply the conntrack settings", "error", err)
	}
}

// trimMemory returns to the OS the garbage from reading the first list and loading the programs. It also lowers GOGC:
// from now on the heap is nearly all Services, which seldom change, so collecting sooner costs little.
func trimMemory() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(steadyGCPercent)
	}
	debug.FreeOSMemory()
}

// TuneConntrack applies the settings that are not zero, if the kernel has conntrack.
func TuneConntrack(c config.Conntrack) error {
	if _, err := os.Stat(conntrackSettings + "max"); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	errs := []error{enlargeConntrack(c)}
	for name, timeout := range map[string]time.Duration{
		"tcp_timeout_established": c.TCPEstablished, "tcp_timeout_close_wait": c.TCPCloseWait,
		"udp_timeout": c.UDP, "udp_timeout_stream": c.UDPStream,
	} {
		if timeout > 0 {
			errs = append(errs, writeNumber(conntrackSettings+name, int(timeout/time.Second)))
		}
	}
	if c.TCPBeLiberal {
		errs = append(errs, writeNumber(conntrackSettings+"tcp_be_liberal", 1))
	}
	return errors.Join(errs...)
}

// enlargeConntrack raises the size of the conntrack table, which all network namespaces share. nf_conntrack_max is
// writable only in the initial namespace. In any other that write fails, and the hash size is then left alone too.
func enlargeConntrack(c config.Conntrack) error {
	entries := max(min(c.MaxPerCore*runtime.NumCPU(), mostScaledEntries), c.Min)
	if c.MaxPerCore == 0 || readNumber(conntrackSettings+"max") >= entries {
		return nil
	}
	if err := writeNumber(conntrackSettings+"max", entries); err != nil || readNumber(conntrackBuckets) >= entries/4 {
		return err
	}
	return writeNumber(conntrackBuckets, entries/4)
}

func readNumber(path string) int {
	text, _ := os.ReadFile(path)
	number, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return number
}

func writeNumber(path string, number int) error {
	if readNumber(path) == number {
		return nil
	}
	return os.WriteFile(path, []byte(strconv.Itoa(number)), 0)
}
