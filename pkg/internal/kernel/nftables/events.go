package nftables

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// eventBuffer holds the events of another program's large transaction. It takes memory only while they wait.
	eventBuffer = 32 << 20
	// settleTime is the wait between another program's change to the table and the repair, so that one repair covers a
	// burst of changes. It also keeps two programs that overwrite each other's table from doing so in a busy loop.
	settleTime = 20 * time.Millisecond
)

// events receives the notifications of nf_tables transactions, except the Table's own. They queue in the socket whether
// or not anyone is waiting.
type events struct {
	file   *os.File
	buffer []byte
}

func openEvents(ownPort uint32) (*events, error) {
	fd, _, err := openNetfilter()
	if err != nil {
		return nil, err
	}
	// This socket filter drops the events of the Table's own transactions, by their netlink port id. All messages in a
	// datagram come from one transaction, so it checks only the first header. Classic BPF loads words in network order.
	const portOffset = 12
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: portOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: binary.BigEndian.Uint32(hostOrder(ownPort)), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 0},
		{Code: unix.BPF_RET | unix.BPF_K, K: readSize},
	}
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	err = errors.Join(
		unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, program),
		setBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, eventBuffer),
	)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &events{file: os.NewFile(uintptr(fd), "nftables events"), buffer: make([]byte, readSize)}, nil
}

func (e *events) close() { _ = e.file.Close() }

func (e *events) subscribe() error { return e.setMembership(unix.NETLINK_ADD_MEMBERSHIP) }

func (e *events) unsubscribe() error { return e.setMembership(unix.NETLINK_DROP_MEMBERSHIP) }

func (e *events) setMembership(option int) error {
	raw, err := e.file.SyscallConn()
	if err != nil {
		return err
	}
	var refused error
	err = raw.Control(func(fd uintptr) {
		refused = unix.SetsockoptInt(int(fd), unix.SOL_NETLINK, option, unix.NFNLGRP_NFTABLES)
	})
	return errors.Join(err, refused)
}

// wait reads events for the given time, or until shortly after one that touches the table or until ctx ends.
func (e *events) wait(ctx context.Context, limit time.Duration) (damaged bool, err error) {
	if err := e.file.SetReadDeadline(time.Now().Add(limit)); err != nil {
		return false, err
	}
	stop := context.AfterFunc(ctx, func() { _ = e.file.SetReadDeadline(time.Now()) })
	defer stop()
	for {
		n, err := e.file.Read(e.buffer)
		lost := errors.Is(err, unix.ENOBUFS)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return damaged, nil
		case err != nil && !lost:
			return damaged, err
		case !damaged && (lost || touchesTable(e.buffer[:n])):
			damaged = true
			_ = e.file.SetReadDeadline(time.Now().Add(settleTime))
		}
	}
}

// touchesTable reports whether a datagram of events may be about the table.
func touchesTable(datagram []byte) bool {
	messages, err := syscall.ParseNetlinkMessage(datagram)
	if err != nil {
		return true
	}
	for _, message := range messages {
		if len(message.Data) < 4 || message.Data[0] != unix.NFPROTO_INET {
			continue
		}
		if string(findAttribute(message.Data[4:], unix.NFTA_TABLE_NAME)) == tableName+"\x00" {
			return true
		}
	}
	return false
}
