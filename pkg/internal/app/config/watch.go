package config

import (
	"context"
	"fmt"

	"github.com/fsnotify/fsnotify"
)

// WatchFile returns a channel that is closed when the file at path is written to
// or renamed. A ConfigMap update does neither, since it swaps a link, so editing
// one does not restart every node's proxy at once.
func WatchFile(ctx context.Context, path string) (<-chan struct{}, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("watch %s: %w", path, err)
	}
	if err := watcher.Add(path); err != nil {
		_ = watcher.Close()
		return nil, fmt.Errorf("watch %s: %w", path, err)
	}
	changed := make(chan struct{})
	go func() {
		defer watcher.Close()
		for {
			select {
			case <-ctx.Done():
				return
			case <-watcher.Errors: // an overflow: the events before it still arrive
			case event := <-watcher.Events:
				if event.Has(fsnotify.Write) || event.Has(fsnotify.Rename) {
					close(changed)
					return
				}
			}
		}
	}()
	return changed, nil
}
