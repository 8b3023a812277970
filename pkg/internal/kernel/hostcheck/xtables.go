package hostcheck

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// xtables reads one family's nat table of iptables-legacy.
type xtables struct {
	// list is the file under /proc/net that names the tables in use.
	list  string
	level int
	// entrySize is that of struct ipt_entry or ip6t_entry.
	entrySize int
	// matched is the summary of the table when it last had kube-proxy's rules. A
	// table can only be read whole, and theirs runs to megabytes.
	matched atomic.Pointer[tableInfo]
}

// tableInfo is a struct ipt_getinfo: the name, the offsets of the hooks, the
// number of entries and their size.
type tableInfo [84]byte

var legacyTables = map[model.Family]*xtables{
	model.IPv4: {list: "ip_tables_names", level: unix.SOL_IP, entrySize: 112},
	model.IPv6: {list: "ip6_tables_names", level: unix.SOL_IPV6, entrySize: 168},
}

func hasLegacyServicesChain(family model.Family) (has bool, err error) {
	x := legacyTables[family]
	// Asking for a table that is not listed would create it.
	tables, err := os.ReadFile("/proc/thread-self/net/" + x.list)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil || !slices.Contains(strings.Fields(string(tables)), "nat") {
		return false, err
	}
	fd, err := unix.Socket(nlquery.AddressFamily(family), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	defer unix.Close(fd)
	const attempts = 10
	for range attempts {
		if has, err = x.read(fd); !errors.Is(err, unix.EAGAIN) { // the table changed meanwhile
			break
		}
	}
	return has, err
}

func (x *xtables) read(fd int) (hasServices bool, err error) {
	const (
		getInfo, getEntries = 64, 65 // IPT_SO_GET_INFO, IPT_SO_GET_ENTRIES
		nameSize            = 32
		headerSize          = 40 // struct ipt_get_entries: the name, then the size
	)
	var info tableInfo
	copy(info[:], "nat")
	if err := getsockopt(fd, x.level, getInfo, info[:]); err != nil {
		return false, fmt.Errorf("read table nat: %w", err)
	}
	if matched := x.matched.Load(); matched != nil && *matched == info {
		return true, nil
	}
	size := info[len(info)-4:]
	entries := make([]byte, headerSize+binary.NativeEndian.Uint32(size))
	copy(entries, "nat")
	copy(entries[nameSize:], size)
	if err := getsockopt(fd, x.level, getEntries, entries); err != nil {
		return false, fmt.Errorf("read table nat: %w", err)
	}
	if hasServices = x.hasRules(entries, servicesChain); hasServices {
		x.matched.Store(&info)
	}
	return hasServices, nil
}

// hasRules reports whether a user's chain exists and holds a rule. A chain begins
// with an entry whose target is ERROR and names it, and ends with one that
// returns. Another ERROR entry always follows.
func (x *xtables) hasRules(entries []byte, chain string) bool {
	const errorTargetSize, standardTargetSize = 64, 40
	marker := "ERROR" + strings.Repeat("\x00", 25)
	start := bytes.Index(entries, []byte(marker+chain+"\x00"))
	if start < 0 {
		return false
	}
	length := len(marker) + bytes.Index(entries[start+len(marker):], []byte(marker))
	return length > errorTargetSize+standardTargetSize+2*x.entrySize
}

// getsockopt passes value both in and out, which none of package unix's variants does.
func getsockopt(fd, level, option int, value []byte) error {
	size := uint32(len(value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
		uintptr(unsafe.Pointer(&value[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}
