package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/rootsock"
)

// ErrNoDaemon says that nothing listens on the control socket.
var ErrNoDaemon = errors.New("no daemon is running")

// FetchStatus asks the daemon that holds the state directory.
func FetchStatus(ctx context.Context, stateDir string) (Status, error) {
	return fetch[Status](ctx, stateDir, statusRoute)
}

// FetchEndpoints lists the endpoints of the Services that match "namespace/name", "namespace/", or "" for all.
func FetchEndpoints(ctx context.Context, stateDir, service string) ([]Endpoint, error) {
	return fetch[[]Endpoint](ctx, stateDir, endpointsRoute+"?service="+url.QueryEscape(service))
}

// FetchLostFlows lists the flows that were lost when the daemon started.
func FetchLostFlows(ctx context.Context, stateDir string) ([]LostFlow, error) {
	return fetch[[]LostFlow](ctx, stateDir, lostRoute)
}

// FetchName asks what a name resolves to for a client. The zero Addr means a client that is no known pod.
func FetchName(
	ctx context.Context, stateDir string, client netip.Addr, name string, qtype uint16,
) (contract.NameExplanation, error) {
	query := url.Values{"client": {client.String()}, "name": {name}, "type": {fmt.Sprint(qtype)}}
	return fetch[contract.NameExplanation](ctx, stateDir, nameRoute+"?"+query.Encode())
}

// FetchPodAddresses returns the addresses of the pod "namespace/name", if it is on this node.
func FetchPodAddresses(ctx context.Context, stateDir, pod string) ([]netip.Addr, error) {
	return fetch[[]netip.Addr](ctx, stateDir, podRoute+"?name="+url.QueryEscape(pod))
}

// FetchOwners returns one owner for each subject.
func FetchOwners(ctx context.Context, stateDir string, subjects []Subject) ([]report.Owner, error) {
	question, err := json.Marshal(subjects)
	if err != nil {
		return nil, err
	}
	return send[[]report.Owner](ctx, stateDir, http.MethodPost, ownersRoute, question)
}

// RemoveKubeProxyRules has the daemon take the node's new flows, and then remove kube-proxy's rules. It returns the
// names of what was removed.
func RemoveKubeProxyRules(ctx context.Context, stateDir string) ([]string, error) {
	return sendOnce[[]string](ctx, stateDir, http.MethodPost, removalRoute, nil)
}

func fetch[T answer](ctx context.Context, stateDir, route string) (T, error) {
	return send[T](ctx, stateDir, http.MethodGet, route, nil)
}

// send retries once, because a daemon that is being replaced closes the connections that it has accepted. By then its
// successor listens on the same socket.
func send[T answer](ctx context.Context, stateDir, method, route string, question []byte) (T, error) {
	body, err := sendOnce[T](ctx, stateDir, method, route, question)
	if err == nil || ctx.Err() != nil {
		return body, err
	}
	return sendOnce[T](ctx, stateDir, method, route, question)
}

func sendOnce[T answer](ctx context.Context, stateDir, method, route string, question []byte) (body T, err error) {
	transport := &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return rootsock.Dial(ctx, "unix", filepath.Join(stateDir, socketFile))
		},
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://sluice"+route, bytes.NewReader(question))
	if err != nil {
		return body, err
	}
	response, err := transport.RoundTrip(request)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED) {
		return body, ErrNoDaemon
	}
	if err != nil {
		return body, fmt.Errorf("ask the daemon: %w", err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode == http.StatusUnprocessableEntity {
		reason, _ := io.ReadAll(response.Body) // whatever has arrived says the most
		return body, errors.New(strings.TrimSpace(string(reason)))
	}
	if response.StatusCode != http.StatusOK {
		return body, fmt.Errorf("ask the daemon for %s: %s", route, response.Status)
	}
	if err := json.NewDecoder(response.Body).Decode(&body); err != nil {
		return body, fmt.Errorf("read the daemon's answer: %w", err)
	}
	return body, nil
}
