// Package manifests reads Kubernetes objects from files, in place of an API server.
package manifests

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
)

const (
	// settleTime is the delay from the first file event to the scan, which lets an editor finish saving. Later events
	// do not extend it, so a directory that keeps changing is still read.
	settleTime = 20 * time.Millisecond
	// emptyTime is how long a file must stay empty or absent to be believed.
	// Many programs save by emptying or removing the file first.
	emptyTime = 300 * time.Millisecond
	// rescanInterval catches what gives no event, such as a link's target changing.
	rescanInterval = 2 * time.Second
)

// Manifests reads objects from a file, or from the .yaml, .yml and .json files of
// a directory. When several define one object, the last by name counts.
type Manifests struct {
	path, nodeName string
	log            *slog.Logger

	files map[string]*manifest
	// holders lists the files that define each object, sorted.
	holders map[identity][]string
	// vanishing says since when a file has been empty or absent.
	vanishing map[string]time.Time
	reported  source.Condition
}

// New returns an error if there is nothing at path.
func New(path, nodeName string, log *slog.Logger) (*Manifests, error) {
	if _, err := os.Stat(path); err != nil {
		return nil, fmt.Errorf("--manifests: %w", err)
	}
	return &Manifests{
		path: filepath.Clean(path), nodeName: nodeName, log: log,
		files: map[string]*manifest{}, holders: map[identity][]string{}, vanishing: map[string]time.Time{},
	}, nil
}

func (m *Manifests) String() string { return m.path }

// Run implements Source.
func (m *Manifests) Run(ctx context.Context, inbox *source.Inbox) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		m.log.Warn("cannot watch the manifests, so changes take up to 2 s", "error", err)
		watcher = new(fsnotify.Watcher)
	} else {
		defer watcher.Close()
	}
	due := time.NewTimer(0)
	defer due.Stop()
	for settling := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-watcher.Errors:
		case event := <-watcher.Events:
			// Two writes within one tick of the clock can leave the same time and size.
			if file := m.files[filepath.Clean(event.Name)]; file != nil {
				file.seen = nil
			}
			if !settling {
				settling = true
				due.Reset(settleTime)
			}
		case <-due.C:
			if err == nil {
				_ = watcher.Add(m.directory()) // the scan reports a path that is gone
			}
			settling = false
			due.Reset(m.scan(inbox))
		}
	}
}

func (m *Manifests) directory() string {
	if info, err := os.Stat(m.path); err == nil && info.IsDir() {
		return m.path
	}
	return filepath.Dir(m.path)
}

func (m *Manifests) list() (map[string]os.FileInfo, error) {
	info, err := os.Stat(m.path)
	if err != nil {
		return nil, err
	}
	if info.Mode().IsRegular() {
		return map[string]os.FileInfo{m.path: info}, nil
	}
	entries, err := os.ReadDir(m.path)
	files := map[string]os.FileInfo{}
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, ".") ||
			!slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name))) {
			continue
		}
		if info, err := os.Stat(filepath.Join(m.path, name)); err == nil && info.Mode().IsRegular() {
			files[filepath.Join(m.path, name)] = info
		}
	}
	return files, err
}

// scan reports what has changed, and returns when to look again.
func (m *Manifests) scan(inbox *source.Inbox) time.Duration {
	changed := map[identity]*item{}
	present, err := m.list()
	if err == nil {
		m.refresh(present, changed)
	}
	condition := m.condition(err)
	if len(changed) > 0 || !m.reported.Listed || condition.Partial != m.reported.Partial ||
		!slices.Equal(condition.Errors, m.reported.Errors) {
		m.reported = condition
		inbox.Put(func(changes *source.Changes) {
			changes.Condition = condition
			for id, last := range changed {
				holders := m.holders[id]
				if len(holders) > 0 {
					last = m.files[holders[len(holders)-1]].items[id]
				}
				last.record(changes, len(holders) > 0)
			}
		})
	}
	if len(m.vanishing) > 0 {
		return emptyTime
	}
	return rescanInterval
}

func (m *Manifests) refresh(present map[string]os.FileInfo, changed map[identity]*item) {
	for path := range present {
		if m.files[path] == nil {
			m.files[path] = &manifest{path: path}
		}
	}
	for path, file := range m.files {
		info, before := present[path], file.items
		switch {
		case m.mayBeSaving(file, info), info != nil && file.isCurrent(info):
			continue
		case info == nil:
			file.items = nil
			delete(m.files, path)
		default:
			file.seen = info
			file.load(m.nodeName)
		}
		m.reindex(path, before, file.items, changed)
	}
}

func (m *Manifests) mayBeSaving(file *manifest, info os.FileInfo) bool {
	if len(file.items) > 0 && (info == nil || info.Size() == 0) {
		if m.vanishing[file.path].IsZero() {
			m.vanishing[file.path] = time.Now()
		}
		if time.Since(m.vanishing[file.path]) < emptyTime {
			return true
		}
	}
	delete(m.vanishing, file.path)
	return false
}

func (m *Manifests) reindex(path string, before, after map[identity]*item, changed map[identity]*item) {
	for id, old := range before {
		if after[id] == nil {
			changed[id] = old
			m.holders[id] = slices.DeleteFunc(m.holders[id], func(p string) bool { return p == path })
			if len(m.holders[id]) == 0 {
				delete(m.holders, id)
			}
		}
	}
	for id, current := range after {
		if before[id] != current {
			changed[id] = current
		}
		if at, known := slices.BinarySearch(m.holders[id], path); !known {
			m.holders[id] = slices.Insert(m.holders[id], at, path)
		}
	}
}

func (m *Manifests) condition(listing error) source.Condition {
	condition := source.Condition{Listed: true, Handwritten: true}
	if listing != nil {
		condition.Errors, condition.Partial = []string{listing.Error()}, !m.reported.Listed || m.reported.Partial
	}
	for _, path := range slices.Sorted(maps.Keys(m.files)) {
		condition.Errors = append(condition.Errors, m.files[path].errors...)
		condition.Partial = condition.Partial || !m.files[path].whole
	}
	return condition
}
