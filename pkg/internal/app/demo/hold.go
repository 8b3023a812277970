package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
)

func (s *stage) hold(ctx context.Context) (string, error) {
	pod, err := s.addPod("sleepy", sleepyPod)
	if err != nil {
		return "", err
	}
	// A request that fails early ends the wait for it to be held.
	request, ctx := errgroup.WithContext(ctx)
	var reply echo.Reply
	request.Go(func() (err error) {
		reply, err = ask(ctx, s.client, sleepyService)
		return err
	})
	if err := await(ctx, "the connection to be held", s.holdsAConnection); err != nil {
		return "", errors.Join(err, context.Cause(ctx))
	}
	server, err := echo.Serve(pod, "sleepy-0", netip.AddrPortFrom(podIP(sleepyPod), 8080))
	if err != nil {
		return "", err
	}
	s.undo = append(s.undo, server.Close)
	err = request.Wait()
	return fmt.Sprintf("a Service's only pod is down, so connect() waits; the pod starts, and %s answers",
		reply.Server), err
}

func (s *stage) holdsAConnection() (bool, error) {
	response, err := s.node.HTTPClient(stepTimeout).Get("http://127.0.0.1:10249/metrics")
	if err != nil {
		return false, err
	}
	defer response.Body.Close()
	metrics, err := io.ReadAll(response.Body)
	return bytes.Contains(metrics, []byte(`sluice_held_connections{namespace="default",service="sleepy"} 1`)), err
}
