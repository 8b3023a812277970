package takeover

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
)

// Listeners are a daemon's listening sockets, under names of its choice. Each
// must be a syscall.Conn, as those of package net are.
type Listeners map[string]net.Listener

// pack puts the listeners' descriptors in a message without duplicating them, so the listeners must stay open until it
// is sent.
func (l Listeners) pack() (m message, err error) {
	m.Kind = kindListeners
	names := make([]string, 0, len(l))
	for name, listener := range l {
		conn, ok := listener.(syscall.Conn)
		if !ok {
			return m, fmt.Errorf("pass listener %s: %T has no descriptor", name, listener)
		}
		raw, err := conn.SyscallConn()
		if err == nil {
			err = raw.Control(func(fd uintptr) { m.descriptors = append(m.descriptors, int(fd)) })
		}
		if err != nil {
			return m, fmt.Errorf("pass listener %s: %w", name, err)
		}
		names = append(names, name)
	}
	m.data, err = json.Marshal(names)
	return m, err
}

// unpackListeners takes over the message's descriptors, also when it fails.
func unpackListeners(m message) (Listeners, error) {
	var names []string
	if err := json.Unmarshal(m.data, &names); err != nil || len(names) != len(m.descriptors) {
		closeDescriptors(m.descriptors)
		return nil, errors.New("the listeners and their names do not match")
	}
	listeners := Listeners{}
	for i, name := range names {
		file := os.NewFile(uintptr(m.descriptors[i]), name)
		listener, err := net.FileListener(file)
		_ = file.Close()
		if err != nil {
			closeDescriptors(m.descriptors[i+1:])
			listeners.Close()
			return nil, fmt.Errorf("adopt listener %s: %w", name, err)
		}
		listeners[name] = listener
	}
	return listeners, nil
}

// Close closes this process's copies.
func (l Listeners) Close() {
	for _, listener := range l {
		_ = listener.Close()
	}
}
