// Package probing holds both ends of the probes of `kubectl sluice check`. It uses
// ordinary sockets, so it works under any proxy.
package probing

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

// Port is where the server listens, for TCP and UDP.
const Port = 8080

// Kind says what a Probe does, and what it must find.
type Kind string

// The kinds.
const (
	// TCP and UDP send Size bytes, and must get the same back.
	TCP Kind = "tcp"
	UDP Kind = "udp"
	// Refusal must have its TCP connection refused.
	Refusal Kind = "refusal"
	// Lookup must find the address Want for the name To.
	Lookup Kind = "lookup"
)

// Probe is one thing to try.
type Probe struct {
	Kind Kind   `json:"kind"`
	To   string `json:"to"`
	Size int    `json:"size,omitempty"`
	Want string `json:"want,omitempty"`
	// Once marks a probe that may fail on a healthy node, and so is not repeated. It runs last, when the others have
	// shown that the proxy knows the new Services.
	Once bool `json:"once,omitempty"`
}

// Plan is all that one client is to try.
type Plan struct {
	Probes []Probe `json:"probes"`
	// RetryFor is how long a probe is repeated until it works, since a proxy takes a moment to learn of a Service.
	RetryFor time.Duration `json:"retryFor"`
}

const (
	attemptTimeout = 3 * time.Second
	pause          = 250 * time.Millisecond
	// mostBytes bounds what the server echoes on one connection.
	mostBytes = 4 << 20
)

// Run returns what went wrong with each probe, or an empty string.
func (p *Plan) Run(ctx context.Context) []string {
	faults := make([]string, len(p.Probes))
	deadline := time.Now().Add(p.RetryFor)
	for _, once := range [...]bool{false, true} {
		var running sync.WaitGroup
		for i, probe := range p.Probes {
			if probe.Once == once {
				running.Go(func() { faults[i] = probe.persist(ctx, deadline) })
			}
		}
		running.Wait()
	}
	return faults
}

func (p Probe) persist(ctx context.Context, deadline time.Time) string {
	for {
		err := p.attempt(ctx)
		if err == nil {
			return ""
		}
		if p.Once || ctx.Err() != nil || time.Now().After(deadline) {
			return err.Error()
		}
		time.Sleep(pause)
	}
}

func (p Probe) attempt(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	switch p.Kind {
	case TCP, UDP:
		return p.echo(ctx)
	case Refusal:
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", p.To)
		if err == nil {
			return errors.Join(fmt.Errorf("%s accepted a connection, although it has no endpoint", p.To), conn.Close())
		}
		if errors.Is(err, syscall.ECONNREFUSED) {
			return nil
		}
		return err
	case Lookup:
		addrs, err := net.DefaultResolver.LookupHost(ctx, p.To)
		if err == nil && !slices.Contains(addrs, p.Want) {
			return fmt.Errorf("%s resolves to %s, without %s", p.To, strings.Join(addrs, " "), p.Want)
		}
		return err
	}
	return fmt.Errorf("this image knows no probe %q", p.Kind)
}

func (p Probe) echo(ctx context.Context) error {
	conn, err := new(net.Dialer).DialContext(ctx, string(p.Kind), p.To)
	if err != nil {
		return err
	}
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	_ = conn.SetDeadline(deadline)
	size := min(max(p.Size, 1), mostBytes)
	sent, got := make([]byte, size), make([]byte, size)
	_, _ = rand.Read(sent)
	// The echo of a large stream must be read while it is being written. A failed write shows in the read.
	go func() { _, _ = conn.Write(sent) }()
	if _, err := io.ReadFull(conn, got); err != nil {
		return fmt.Errorf("no echo of %d bytes: %w", size, err)
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("%s echoed other bytes than it was sent", p.To)
	}
	return nil
}

// Serve echoes streams and datagrams until ctx ends.
func Serve(ctx context.Context, port int) error {
	address := fmt.Sprint(":", port)
	streams, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	defer streams.Close()
	datagrams, err := new(net.ListenConfig).ListenPacket(ctx, "udp", address)
	if err != nil {
		return err
	}
	defer datagrams.Close()
	failed := make(chan error, 2)
	go func() { failed <- echoStreams(streams) }()
	go func() { failed <- echoDatagrams(datagrams) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

func echoStreams(listener net.Listener) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(attemptTimeout))
			_, _ = io.CopyN(conn, conn, mostBytes)
		}()
	}
}

func echoDatagrams(conn net.PacketConn) error {
	buffer := make([]byte, 1<<16)
	for {
		size, client, err := conn.ReadFrom(buffer)
		if err != nil {
			return err
		}
		_, _ = conn.WriteTo(buffer[:size], client) // the client tries again
	}
}
