// Package xtables reads and rewrites the tables of iptables-legacy, without that program.
package xtables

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

// layout says how iptables-legacy keeps the tables of one family.
type layout struct {
	// name is ip or ip6.
	name  string
	level int
	// entrySize is that of struct ipt_entry or ip6t_entry, and offsetsAt is where its target_offset is.
	entrySize, offsetsAt int
}

var layouts = map[model.Family]layout{
	model.IPv4: {name: "ip", level: unix.SOL_IP, entrySize: 112, offsetsAt: 88},
	model.IPv6: {name: "ip6", level: unix.SOL_IPV6, entrySize: 168, offsetsAt: 140},
}

// Table is a table of iptables-legacy.
type Table struct {
	Family model.Family
	Name   string
}

// Tables lists the tables in use. Asking the kernel about any other would create it.
func Tables() (tables []Table, err error) {
	for _, family := range model.Families() {
		names, err := os.ReadFile("/proc/thread-self/net/" + layouts[family].name + "_tables_names")
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		for name := range strings.FieldsSeq(string(names)) {
			tables = append(tables, Table{family, name})
		}
	}
	return tables, nil
}

// Summary is a struct ipt_getinfo. It costs the same to read however large the table is.
type Summary [84]byte

// The places of a summary's fields. Those of the chains and the policies hold an offset for each hook.
const validHooksAt, chainsAt, policiesAt, countAt, sizeAt = 32, 36, 56, 76, 80

func (s *Summary) field(at int) int { return int(binary.NativeEndian.Uint32(s[at:])) }

// Summary reads the table's summary, which changes whenever the table's size does.
func (t Table) Summary() (s Summary, err error) {
	const getInfo = 64 // IPT_SO_GET_INFO
	copy(s[:], t.Name)
	return s, t.ask(getInfo, s[:])
}

// read returns the table's entries, which the kernel gives only all at once.
func (t Table) read() (s Summary, entries []byte, err error) {
	const (
		getEntries           = 65     // IPT_SO_GET_ENTRIES
		nameSize, headerSize = 32, 40 // struct ipt_get_entries: the name, then the size
		attempts             = 10
	)
	for range attempts {
		if s, err = t.Summary(); err != nil {
			break
		}
		request := make([]byte, headerSize+s.field(sizeAt))
		copy(request, t.Name)
		copy(request[nameSize:], s[sizeAt:])
		entries, err = request[headerSize:], t.ask(getEntries, request)
		if !errors.Is(err, unix.EAGAIN) { // the table changed meanwhile
			break
		}
	}
	return s, entries, err
}

// ask calls getsockopt with a value that goes both in and out, which none of package unix's variants does.
func (t Table) ask(option int, value []byte) error {
	return t.withSocket("read", func(fd, level int) error {
		size := uint32(len(value))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
			uintptr(unsafe.Pointer(&value[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno != 0 {
			return errno
		}
		return nil
	})
}

func (t Table) withSocket(action string, call func(fd, level int) error) error {
	fd, err := unix.Socket(nlquery.AddressFamily(t.Family), unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = call(fd, layouts[t.Family].level)
		_ = unix.Close(fd)
	}
	if err != nil {
		return fmt.Errorf("%s %s table %s: %w", action, t.Family, t.Name, err)
	}
	return nil
}

// FamilyName returns ip or ip6.
func (t Table) FamilyName() string { return layouts[t.Family].name }
