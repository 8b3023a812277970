package takeover

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// protocolVersion rises when a release cannot follow the exchanges of the one
// before. New fields in a header need no new version.
const protocolVersion = 1

const (
	// descriptorsPerPacket is the kernel's SCM_MAX_FD.
	descriptorsPerPacket = 253
	// packetBytes fits the smallest default send buffer with room to spare.
	packetBytes = 64 << 10
	// maxDescriptors is two for each of four million connections.
	maxDescriptors = 8 << 20
)

type kind string

const (
	kindHello     kind = "hello"
	kindListeners kind = "listeners"
	kindExport    kind = "export"
	kindSnapshot  kind = "snapshot"
	kindReady     kind = "ready"
	kindDone      kind = "done"
	// kindRefused may come in place of any of the owner's answers.
	kindRefused kind = "refused"
)

// header is the first packet of a message. Packets of descriptors follow it, and
// then packets of data.
type header struct {
	Kind kind `json:"kind"`
	// Versions are those that the successor speaks.
	Versions []int `json:"versions,omitempty"`
	// Format is that of the successor's stored state. The first release sent none.
	Format int `json:"format,omitempty"`
	// Lease is the time within which the successor either sends its next message or is killed by its fence.
	Lease       time.Duration `json:"leaseNanoseconds,omitempty"`
	Reason      string        `json:"reason,omitempty"`
	Descriptors int           `json:"descriptors,omitempty"`
	Bytes       int           `json:"bytes,omitempty"`
}

type message struct {
	header
	descriptors []int
	data        []byte
}

// refusedError is the owner's answer that it has called off the takeover and keeps serving.
type refusedError struct{ reason string }

func (e *refusedError) Error() string { return "the running daemon refused: " + e.reason }

// wire carries messages over a SOCK_SEQPACKET connection.
type wire struct{ *net.UnixConn }

func (w *wire) send(m message) error {
	m.Descriptors, m.Bytes = len(m.descriptors), len(m.data)
	text, err := json.Marshal(m.header)
	if err == nil {
		_, err = w.Write(text)
	}
	for descriptors := range slices.Chunk(m.descriptors, descriptorsPerPacket) {
		if err == nil {
			_, _, err = w.WriteMsgUnix([]byte{0}, unix.UnixRights(descriptors...), nil)
		}
	}
	for data := range slices.Chunk(m.data, packetBytes) {
		if err == nil {
			_, err = w.Write(data)
		}
	}
	if err != nil {
		return fmt.Errorf("send %s: %w", m.Kind, plain(err))
	}
	return nil
}

// receive reads a message of the given kind. The caller owns its descriptors.
func (w *wire) receive(want kind) (message, error) {
	var m message
	err := w.receiveHeader(&m.header, want)
	for err == nil && len(m.descriptors) < m.Descriptors {
		err = w.receiveDescriptors(&m)
	}
	if err == nil {
		m.data = make([]byte, m.Bytes)
		_, err = io.ReadFull(w, m.data)
	}
	if err != nil {
		closeDescriptors(m.descriptors)
		return message{}, fmt.Errorf("wait for %s: %w", want, plain(err))
	}
	return m, nil
}

func (w *wire) receiveHeader(h *header, want kind) error {
	packet := make([]byte, packetBytes)
	n, err := w.Read(packet)
	if err != nil {
		return err
	}
	*h, err = parseHeader(packet[:n], want)
	return err
}

func parseHeader(packet []byte, want kind) (h header, err error) {
	if err := json.Unmarshal(packet, &h); err != nil {
		return h, fmt.Errorf("parse header: %w", err)
	}
	switch {
	case h.Kind == kindRefused:
		return h, &refusedError{h.Reason}
	case h.Kind != want:
		return h, fmt.Errorf("got %q", h.Kind)
	case h.Descriptors < 0 || h.Descriptors > maxDescriptors || h.Bytes < 0 || h.Bytes > contract.MaxSnapshotState:
		return h, fmt.Errorf("%d descriptors and %d bytes are out of range", h.Descriptors, h.Bytes)
	}
	return h, nil
}

func (w *wire) receiveDescriptors(m *message) error {
	control := make([]byte, unix.CmsgSpace(4*descriptorsPerPacket))
	_, n, flags, _, err := w.ReadMsgUnix(make([]byte, 1), control)
	if err != nil {
		return err
	}
	parts, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil {
		return err
	}
	before := len(m.descriptors)
	for _, part := range parts {
		descriptors, _ := unix.ParseUnixRights(&part) // nothing else was asked for
		m.descriptors = append(m.descriptors, descriptors...)
	}
	switch {
	case flags&unix.MSG_CTRUNC != 0:
		return fmt.Errorf("only %d of %d descriptors fit (raise this daemon's limit on open files)", len(m.descriptors),
			m.Descriptors)
	case len(m.descriptors) == before || len(m.descriptors) > m.Descriptors:
		return fmt.Errorf("got %d descriptors of %d", len(m.descriptors), m.Descriptors)
	}
	return nil
}

var errHungUp = errors.New("the other daemon hung up")

// plain strips the socket addresses from an error, and turns every error that means a vanished peer into errHungUp.
func plain(err error) error {
	for _, gone := range []error{io.EOF, io.ErrUnexpectedEOF, unix.ECONNRESET, unix.EPIPE} {
		if errors.Is(err, gone) {
			return errHungUp
		}
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}

func closeDescriptors(descriptors []int) {
	for _, fd := range descriptors {
		_ = unix.Close(fd)
	}
}
