package hostnet

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/cilium/ebpf/link"
)

// pins is the directory that keeps eBPF links alive. Later releases must find
// what is in it:
//
//	ingress-INDEX, egress-INDEX   tcx links
//	node-lookup, relay-lookup     the links on each namespace's socket lookups
//	lookup                        format 1's link on the node's socket lookups
//	clsact-INDEX/                 an empty directory: sluice made that link's qdisc
//
// A Host keeps no descriptor of an eBPF link open, so a link lives exactly as long as its pin.
type pins string

const nodeLookupPin, relayLookupPin = "node-lookup", "relay-lookup"

func pinsIn(pinDir string) pins { return pins(filepath.Join(pinDir, "links")) }

func (p pins) path(name string) string { return filepath.Join(string(p), name) }

func (p pins) hook(h hook) string { return p.path(fmt.Sprintf("%s-%d", h.direction, h.link)) }

func (p pins) qdisc(link int) string { return p.path("clsact-" + strconv.Itoa(link)) }

// forgetLink removes all that is kept for one link.
func (p pins) forgetLink(link int) error {
	return errors.Join(unpin(p.hook(hook{link, ingress})), unpin(p.hook(hook{link, egress})), os.RemoveAll(p.qdisc(link)))
}

func (p pins) list() ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(string(p))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list pinned links: %w", err)
	}
	return entries, nil
}

// parseHook is the inverse of pins.hook, for the last element of the path.
func parseHook(name string) (hook, bool) {
	for _, dir := range attachOrder {
		if number, ok := strings.CutPrefix(name, dir.String()+"-"); ok {
			index, err := strconv.Atoi(number)
			return hook{index, dir}, err == nil
		}
	}
	return hook{}, false
}

// loadPin returns the link at path, or nil if there is none.
func loadPin(path string) (link.Link, *link.Info, error) {
	l, err := link.LoadPinnedLink(path, nil)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil, nil
	}
	if err != nil {
		return nil, nil, fmt.Errorf("open %s: %w", path, err)
	}
	info, err := l.Info()
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("read %s: %w", path, err), l.Close())
	}
	return l, info, nil
}

// pin keeps l alive at path, in place of whatever was there.
func pin(l link.Link, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := unpin(path); err != nil {
		return err
	}
	return l.Pin(path)
}

// unpin detaches the link at path and removes it. Removal alone would detach it
// only later, and only if no process has it open.
func unpin(path string) error {
	if l, err := link.LoadPinnedLink(path, nil); err == nil {
		if err := errors.Join(l.Detach(), l.Close()); err != nil {
			return fmt.Errorf("detach %s: %w", path, err)
		}
	}
	return os.RemoveAll(path)
}
