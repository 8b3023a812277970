package hostcheck

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// legacyFamily says how iptables-legacy keeps the tables of one family.
type legacyFamily struct {
	// name is ip or ip6.
	name  string
	level int
	// entrySize is that of struct ipt_entry or ip6t_entry, and offsetsAt is where its target_offset is.
	entrySize, offsetsAt int
}

var legacyFamilies = map[model.Family]legacyFamily{
	model.IPv4: {name: "ip", level: unix.SOL_IP, entrySize: 112, offsetsAt: 88},
	model.IPv6: {name: "ip6", level: unix.SOL_IPV6, entrySize: 168, offsetsAt: 140},
}

// legacyTable is a table of iptables-legacy.
type legacyTable struct {
	family model.Family
	name   string
}

// legacyTables lists the tables in use. Asking the kernel about any other would create it.
func legacyTables() (tables []legacyTable, err error) {
	for _, family := range model.Families() {
		names, err := os.ReadFile("/proc/thread-self/net/" + legacyFamilies[family].name + "_tables_names")
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for name := range strings.FieldsSeq(string(names)) {
			tables = append(tables, legacyTable{family, name})
		}
	}
	return tables, nil
}

// summary is a struct ipt_getinfo. It costs the same to read however large the table is.
type summary [84]byte

// The places of a summary's fields. Those of the chains and the policies hold an offset for each hook.
const validHooksAt, chainsAt, policiesAt, sizeAt = 32, 36, 56, 80

func (s *summary) field(at int) int { return int(binary.NativeEndian.Uint32(s[at:])) }

func (t legacyTable) summary() (s summary, err error) {
	const getInfo = 64 // IPT_SO_GET_INFO
	copy(s[:], t.name)
	return s, t.ask(getInfo, s[:])
}

// read returns the table's entries, which the kernel gives only all at once.
func (t legacyTable) read() (s summary, entries []byte, err error) {
	const (
		getEntries           = 65     // IPT_SO_GET_ENTRIES
		nameSize, headerSize = 32, 40 // struct ipt_get_entries: the name, then the size
		attempts             = 10
	)
	for range attempts {
		if s, err = t.summary(); err != nil {
			break
		}
		request := make([]byte, headerSize+s.field(sizeAt))
		copy(request, t.name)
		copy(request[nameSize:], s[sizeAt:])
		entries, err = request[headerSize:], t.ask(getEntries, request)
		if !errors.Is(err, unix.EAGAIN) { // the table changed meanwhile
			break
		}
	}
	return s, entries, err
}

// ask calls getsockopt with a value that goes both in and out, which none of package unix's variants does.
func (t legacyTable) ask(option int, value []byte) error {
	fd, err := unix.Socket(nlquery.AddressFamily(t.family), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("read %s table %s: %w", t.family, t.name, err)
	}
	defer unix.Close(fd)
	size := uint32(len(value))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(legacyFamilies[t.family].level), uintptr(option),
		uintptr(unsafe.Pointer(&value[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return fmt.Errorf("read %s table %s: %w", t.family, t.name, errno)
	}
	return nil
}
